"""Serve a small model with stock SGLang's default, its best setting and this cache, and compare.

It runs on the CPU and downloads nothing.
"""

import argparse
import importlib.util
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

from sglang_gdn_cache.harness import traffic
from sglang_gdn_cache.harness.command import workspace
from sglang_gdn_cache.harness.contestants import DEFAULT, DENSE, OURS
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server

if TYPE_CHECKING:
    from sglang_gdn_cache.harness.reference import Reference

_PREFIXES = traffic.shared_prefixes(groups=4, users=8, prefix=2000, question=40, reply=16)
_CHATS = traffic.ChatShape(chats=4, turns=3, system=1000, document=3000, question=100, reply=300)


@dataclass(frozen=True)
class Result:
    runs: dict[str, traffic.Run]
    judged: int
    judged_hits: int
    worst_error: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in ("torch", "sglang") if not importlib.util.find_spec(name)]:
        print(
            f"The demo needs {' and '.join(missing)}. Install this package's [cuda] extra, or its "
            "[cpu] extra and then `pip install --no-deps sglang==1.0.1`.",
            file=sys.stderr,
        )
        return 1
    with workspace() as folder:
        return report(_race(folder))


def _race(folder: Path) -> dict[str, Result]:
    start = time.monotonic()

    def say(step: str) -> None:
        print(f"[{time.monotonic() - start:3.0f} s] {step}", file=sys.stderr, flush=True)

    say("Building a small hybrid model")
    model = small_model(folder)

    from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
    from sglang_gdn_cache.harness.reference import Reference

    reference, tokenizer = Reference(model), build_tokenizer()
    flags = ["--chat-template", traffic.write_template(tokenizer, folder / "template.jinja")]
    loads = {
        "Shared prefixes": _PREFIXES,
        "Reasoning chats": traffic.chats(tokenizer, _CHATS, folder / "chats.json"),
    }
    results = {}
    for contestant in DEFAULT, DENSE, OURS:
        say(f"{contestant.name}: starting the server, which takes about a minute")
        with contestant.server(model, *flags, log=folder / "server.log") as server:
            runs = {}
            for name, load in loads.items():
                say(f"{contestant.name}: sglang.benchmark.server_traffic, {name.lower()}")
                runs[name] = traffic.drive(server, load, concurrency=1)
            say(f"{contestant.name}: checking answers against transformers")
            results[contestant.name] = Result(runs, *_judge(server, reference))
    return results


def _judge(server: Server, reference: "Reference") -> tuple[int, int, float]:
    """Return how many replies were judged, how many of them hit, and the worst error.

    The serving benchmark keeps no logprobs, so this sends its own two-turn chats on one prefix.
    """
    from sglang_gdn_cache.harness.client import Client, cached

    client = Client(server)
    prefix = client.tokens(1000)
    for _ in range(6):
        prompt = prefix + client.tokens(100)
        client.ask(prompt + client.ask(prompt, 16)["output_ids"] + client.tokens(100), 16)
    hits = sum(cached(reply) > 0 for _, reply in client.answers)
    return len(client.answers), hits, client.worst_error(reference)


def report(results: dict[str, Result]) -> int:
    """Print the comparison, and return the exit status."""
    from sglang_gdn_cache.harness.reference import TOLERANCE

    columns, rows = results.values(), []
    for load in results[OURS.name].runs:
        runs = [result.runs[load] for result in columns]
        rows += [
            [f"{load}: hit rate", *(f"{run.hit_rate:.1%}" for run in runs)],
            [f"{load}: median time to first token", *(f"{r.median_ttft_ms:.0f} ms" for r in runs)],
        ]
    rows += [
        ["Judged replies that hit", *(f"{r.judged_hits} of {r.judged}" for r in columns)],
        ["Worst logprob difference from transformers", *(f"{r.worst_error:.1e}" for r in columns)],
    ]
    headers = ["Small model, on the CPU", *results]
    align = ["left"] + ["right"] * len(results)
    print(f"\n{tabulate(rows, headers, disable_numparse=True, colalign=align)}\n")

    print(f"Stock's best setting for these loads is `{' '.join(map(str, DENSE.flags))}`.")
    failures = [
        f"{name}: answers differ from transformers by more than {TOLERANCE}."
        for name, result in results.items()
        if not result.worst_error <= TOLERANCE
    ]
    if not results[OURS.name].judged_hits:
        failures.append("None of our judged replies hit the cache, so nothing was shown.")
    for failure in failures:
        print(f"FAILED. {failure}", file=sys.stderr)
    if not failures:
        print(f"All servers give the answers of transformers, within {TOLERANCE}.")
    return 1 if failures else 0
