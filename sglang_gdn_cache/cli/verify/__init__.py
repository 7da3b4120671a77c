"""Check on a running server that a hit gives the logprobs of a cold run.

It sends ordinary requests under salts of its own, and flushes nothing. The exit status is 0 if
every hit is sound, 1 if a state is wrong, and 2 if the server could not be checked.
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from sglang_gdn_cache.cli import values
from sglang_gdn_cache.cli.remote import RemoteError
from sglang_gdn_cache.cli.verify import conversations
from sglang_gdn_cache.cli.verify.checkpoints import Hit, Outcome, Search
from sglang_gdn_cache.cli.verify.conversations import Conversation
from sglang_gdn_cache.cli.verify.endpoint import Endpoint
from sglang_gdn_cache.cli.verify.judge import FLOORS, Result, judge, precision_of, run_cold
from sglang_gdn_cache.core.placement.exact import Place

_UNCHECKED = "unchecked"
_STATUS = {Result.SOUND: 0, Result.WRONG: 1, _UNCHECKED: 2}
_METHOD = f"""
On each data-parallel rank, it leaves each kind of checkpoint, hits it, and scores eight given
tokens. It scores them cold three times too. The difference is the mean, in nats, over each
position's five likeliest tokens. A hit over the limit is scored on two more continuations, and the
median decides. The limit is three times the cold runs' spread, and at least the floor. A limit over
four floors is "unstable", and does not pass. The default floor goes by the server's coarsest
format: {", ".join(f"{name} {nats}" for name, nats in FLOORS.items())}.
The built-in conversation takes about 120 requests, at most three at a time, of which four prefill a
whole chunk. Some kinds may not be reached: "rung" on a full cache and on KDA and Mamba2 layers,
"message" on Mamba2 layers, "reply" with speculation, and "decode" and "reply" with deterministic
inference.
"""


@dataclass(frozen=True)
class Check:
    kind: Place
    source: str
    dp_rank: int
    depth: int
    result: Result
    difference: float
    spread: float
    limit: float


@dataclass
class Report:
    verdict: str
    message: str
    precision: str | None
    floor: float | None
    checks: list[Check]
    unreached: dict[Place, str]
    """The kinds of checkpoint that were never hit, each with the reason."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _METHOD
    parser.add_argument(
        "url", nargs="?", default="http://localhost:30000", help="the server (default: %(default)s)"
    )
    parser.add_argument("--api-key", help="the key that the server's clients use, if it has one")
    parser.add_argument(
        "--conversations",
        type=Path,
        metavar="FILE",
        help="Chat Completions requests as JSON Lines in UTF-8, in place of the built-in tool "
        "loop. Their messages (text only, less final replies), tools, chat_template_kwargs and "
        "reasoning_effort are used. To reach every kind of checkpoint, include a system prompt, a "
        "second turn, and a conversation that ends in a tool's result",
    )
    parser.add_argument(
        "--limit",
        type=values.count,
        default=8,
        metavar="N",
        help="how many of the file's conversations to send, from its start (default: %(default)s)",
    )
    parser.add_argument(
        "--floor",
        type=values.nats,
        metavar="NATS",
        help="the difference that is always put down to rounding (default: by the server's dtype)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print verdict (sound, wrong or unchecked), message, precision, floor, unreached (a "
        "reason for each kind) and checks. A check has kind, source, dp_rank, depth, result "
        "(sound, unstable or wrong), difference, spread and limit",
    )


def run(args: argparse.Namespace) -> int:
    report = Report(_UNCHECKED, "", None, None, [], {})
    try:
        chats = _conversations(args.conversations, args.limit)
        server = Endpoint(args.url, args.api_key)
        report.precision = precision_of(server.info)
        report.floor = args.floor or FLOORS[report.precision]
        _examine(server, chats, report.floor, report)
        trouble = None
    except (RemoteError, conversations.BadFile) as error:
        trouble = str(error)
    # Left uncaught, these would end in the status that means a wrong state.
    except (LookupError, TypeError, ValueError) as error:
        trouble = f"The server does not answer as SGLang does ({error!r})."
    report.verdict, report.message = _conclude(report, trouble)
    print(json.dumps(asdict(report), indent=2) if args.json else _as_text(report))
    return _STATUS[report.verdict]


def _conversations(path: Path | None, limit: int) -> list[Conversation]:
    chats = conversations.read(path) if path else [conversations.BUILT_IN]
    if len(chats) > limit:
        print(f"Sending the first {limit} of {len(chats):,} conversations.", file=sys.stderr)
    return chats[:limit]


def _examine(server: Endpoint, chats: Sequence[Conversation], floor: float, report: Report) -> None:
    """Adds to `report` as it goes, so that a wrong state is not lost if the server then fails."""
    for source, outcome in tqdm(
        _outcomes(server, chats), unit=" checks", leave=False, disable=None
    ):
        if isinstance(outcome, Hit):
            found = judge(outcome, functools.partial(run_cold, server, outcome.prefix), floor)
            depth = len(outcome.prefix)
            report.checks.append(Check(outcome.place, source, server.rank, depth, **asdict(found)))
            report.unreached.pop(outcome.place, None)
        # What the server did says more than what some other conversation lacks.
        elif all(check.kind is not outcome.place for check in report.checks) and (
            outcome.by_chance or outcome.place not in report.unreached
        ):
            report.unreached[outcome.place] = outcome.why


def _outcomes(server: Endpoint, chats: Sequence[Conversation]) -> Iterator[tuple[str, Outcome]]:
    search = Search(server)
    for rank in range(server.ranks):
        server.rank = rank
        yield "plain text", search.rung()  # First, since it needs free slots.
        for chat in chats:
            yield from ((chat.name, outcome) for outcome in search.in_chat(chat))
        yield from (("plain text", outcome) for outcome in search.in_plain_text())


def _conclude(report: Report, trouble: str | None) -> tuple[str, str]:
    def kinds(*results: Result) -> list[str]:
        found = {check.kind for check in report.checks if check.result in results}
        return [place for place in Place if place in found]

    if wrong := kinds(Result.WRONG):
        return Result.WRONG, (
            "WRONG STATE: hits differ from cold runs by more than rounding, at "
            f"{', '.join(wrong)}. Do not serve with this cache. {trouble or ''}"
        ).strip()
    if not trouble and not report.checks:
        trouble = "No request hit the cache."
    if not trouble and (unstable := kinds(Result.UNSTABLE)):
        trouble = (
            f"Cold runs disagree with each other too much to judge {', '.join(unstable)}. If the "
            "model is as noisy on a server without this cache, raise --floor."
        )
    if trouble:
        return _UNCHECKED, f"NOT CHECKED: {trouble}"
    missed = f" Not reached, and so not checked: {', '.join(report.unreached)}."
    return Result.SOUND, (
        f"SOUND: hits agree with cold runs at {len(kinds(Result.SOUND))} of {len(Place)} kinds of "
        f"checkpoint, in {report.precision}.{missed if report.unreached else ''}"
    )


def _as_text(report: Report) -> str:
    """Shows the worst hit of each kind."""
    rows: list[Sequence[object]] = []
    for place in Place:
        if checks := [check for check in report.checks if check.kind is place]:
            worst = max(checks, key=lambda c: (list(Result).index(c.result), c.difference))
            figures = (f"{nats:.2g}" for nats in (worst.difference, worst.spread, worst.limit))
            where = (
                ""
                if worst.result is Result.SOUND
                else f", {worst.depth:,} tokens into {worst.source}"
            )
            rows.append([place, len(checks), *figures, worst.result + where])
        elif place in report.unreached:
            rows.append([place, 0, "", "", "", f"not reached: {report.unreached[place]}"])
    headers = "Checkpoint", "Hits", "Off by (nats)", "Cold spread", "Limit", "Result"
    table = tabulate(rows, headers, tablefmt="plain", disable_numparse=True)
    return f"{table}\n\n{report.message}" if rows else report.message
