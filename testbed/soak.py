"""Many clients on a small pool: forking chats, aborts, retractions and salts, all judged."""

import contextlib
import functools
import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS, WORD_IDS
from sglang_gdn_cache.harness.client import Reply, cached, error, finish, random_tokens, stream
from sglang_gdn_cache.harness.contestants import OURS
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server
from testbed import metrics, probes
from testbed.disaggregated import Pair

SLOTS = 12
# Sixteen clients keep every slot live, so checkpoints last only in the calmer waves. Between
# waves the server is idle, and SGLang checks for leaks.
_WAVES = (16, 5, 16, 8)
_WAVE_REQUESTS = 40
_LONGEST = 700


@dataclass(frozen=True)
class Config:
    page: int
    mixed: bool
    overlap: bool
    flags: tuple[object, ...] = ()
    """Those of a further mode."""

    def __str__(self) -> str:
        return f"page{self.page}" + "-mixed" * self.mixed + "-overlap" * self.overlap

    def server(
        self,
        model: Path,
        folder: Path,
        *more: object,
        kind: Callable[..., Server] = Server,
        env: dict[str, str] | None = None,
    ) -> Server:
        flags = [
            *OURS.flags,
            "--enable-metrics",
            *("--page-size", self.page),
            *("--chunked-prefill-size", 256),
            *("--max-mamba-cache-size", SLOTS),
            *("--max-running-requests", SLOTS),
            *("--max-total-tokens", 4096),
            *["--enable-mixed-chunk"] * self.mixed,
            *["--disable-overlap-schedule"] * (not self.overlap),
            *self.flags,
        ]
        checks = probes.plugin_env(folder / "steps", f"{probes.__name__}:log_mixed_steps") | {
            "SGLANG_TEST_RETRACT": "1",
            "SGLANG_TEST_RETRACT_INTERVAL": "13",
            "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "1",
        }
        return kind(model, *flags, *more, env=checks | (env or {}), log=folder / f"{self}.log")


CONFIGS = [Config(*values) for values in itertools.product((1, 64), (False, True), (True, False))]


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    salt: str
    output: list[int] = field(default_factory=list)


class Chats:
    """Makes each request from a recent one, in the ways that real clients do."""

    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        start, end = SPECIAL_IDS["<|im_start|>"], SPECIAL_IDS["<|im_end|>"]
        self._openings = [
            [start, *b"system\n", *random_tokens(rng, size), end, ord("\n"), start, *b"user\n"]
            for size in (20, 118, 280)
        ]
        self.recent: deque[Turn] = deque(maxlen=6)

    def next(self, rng: random.Random) -> Turn:
        new = random_tokens(rng, rng.choice((1, 5, 40, 64, 130, 300)) + rng.randrange(3))
        recent = [turn for turn in self.recent.copy() if len(turn.prompt) < _LONGEST]
        if not recent or rng.random() < 0.15:
            return Turn(rng.choice(self._openings) + new, rng.choice("ab"))
        last = rng.choice(recent)
        history = last.prompt + last.output
        prompts = {
            "appended": history + new,
            "continued": history,
            "regenerated": last.prompt,
            "reasoning dropped": last.prompt[:-4] + new,
            "forked": history[: rng.randrange(len(history))] + new,
        }
        return Turn(rng.choices(list(prompts.values()), (4, 1, 1, 2, 2))[0], last.salt)


@dataclass
class Report:
    replies: int = 0
    with_logprobs: int = 0
    hits: int = 0
    stops: int = 0
    aborts: int = 0
    new_salts: int = 0
    retractions: int = 0
    evictions: int = 0
    mixed_steps: int = 0
    worst_error: float = 0.0
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Exchange:
    rid: str
    prompt: list[int]
    reply: Reply
    new_salt: bool


def _send(server: Server, chats: Chats, rid: str, logprob_share: float) -> _Exchange:
    rng = random.Random(rid)
    turn = chats.next(rng)
    new_salt = rng.random() < 0.05
    salt = rid if new_salt else turn.salt
    options: dict[str, Any] = {
        "rid": rid,
        "cache_salt": salt,
        "logprobs": rng.random() < logprob_share,
        "sampling": {"stop_token_ids": rng.sample(WORD_IDS, rng.choice((1, 100)))},
    }
    length = rng.choice((1, 2, 4, 8, 8, 12, 20, 70))
    if rng.random() < 0.12:
        reply = _interrupt(server, turn.prompt, rng, options)
    else:
        reply = server.generate(turn.prompt, length, **options)
    # An aborted request is followed up too: it may have published a state.
    chats.recent.append(Turn(turn.prompt, salt, reply.get("output_ids") or []))
    return _Exchange(rid, turn.prompt, reply, new_salt)


def _interrupt(
    server: Server, prompt: list[int], rng: random.Random, options: dict[str, Any]
) -> Reply:
    start = server.stream if isinstance(server, Pair) else functools.partial(stream, server)
    if rng.random() < 0.3:
        with contextlib.closing(start(prompt, 70, **options)) as chunks:
            return list(itertools.islice(chunks, rng.randint(1, 6)))[-1]
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(list, start(prompt, 70, **options))
        time.sleep(rng.choice((0.01, 0.05, 0.2, 0.6)))
        server.post("/abort_request", {"rid": options["rid"]})
        return replies.result()[-1]


def _judge(exchange: _Exchange, reference: Reference, report: Report) -> None:
    reply, meta = exchange.reply, exchange.reply["meta_info"]
    if finish(reply) not in ("length", "stop"):
        report.aborts += 1
        return
    wrong_by = error(reference, exchange.prompt, reply)
    report.replies += 1
    report.with_logprobs += bool(meta.get("output_token_logprobs"))
    report.hits += cached(reply) > 0
    report.stops += finish(reply) == "stop"
    report.new_salts += exchange.new_salt
    report.retractions += meta["num_retractions"]
    report.worst_error = max(report.worst_error, wrong_by)
    name = f"{exchange.rid} ({cached(reply)} of {len(exchange.prompt)} tokens cached)"
    if wrong_by > TOLERANCE:
        report.failures.append(f"{name} is wrong by {wrong_by:.3g} nats")
    if exchange.new_salt and cached(reply):
        report.failures.append(f"{name} hit under a salt that nobody had used")


def soak(
    server: Server,
    config: Config,
    reference: Reference,
    replies: int,
    seed: int = 0,
    progress: Callable[[int], object] = lambda _: None,
) -> Report:
    """Load a server of `config` until `replies` have finished. A leak, hang or crash raises."""
    report, chats = Report(), Chats(seed)
    # SGLang mixes no batch in which a request returns logprobs, so whole waves go without.
    # Greedy tokens are judged in their place.
    shares = itertools.cycle((0.0, 0.0, 1.0) if config.mixed else (1.0,))
    for wave, clients in enumerate(itertools.cycle(_WAVES)):
        share, before = next(shares), report.replies
        # An abort takes every request whose id starts with the one given, hence the full stop.
        rids = [f"{config}/{seed}/{wave}/{i}." for i in range(_WAVE_REQUESTS)]
        pool = ThreadPoolExecutor(clients)
        try:
            for sent in [pool.submit(_send, server, chats, rid, share) for rid in rids]:
                _judge(sent.result(), reference, report)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        metrics.require_no_leak(
            server, None if "--enable-unified-memory" in config.flags else SLOTS
        )
        progress(report.replies - before)
        if report.replies >= replies:
            break
    # A flush runs SGLang's leak check once more, and needs a live scheduler to answer.
    server.flush()
    report.evictions = metrics.total(server, "sglang:gdn_cache_evictions_total")
    report.mixed_steps = probes.mixed_steps(server)
    expected = ["hits", "stops", "aborts", "new_salts", "retractions", "evictions"]
    expected += ["mixed_steps"] * config.mixed
    report.failures += [f"no {name} happened" for name in expected if not getattr(report, name)]
    return report
