"""The settings of a replay, and its results."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from sglang_gdn_cache.core.reporting.reasons import Reason
from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.search.contestants import Arguments, Contestant
from sglang_gdn_cache.replay.simulation.costs import Costs
from sglang_gdn_cache.replay.traces.timing import Timing

CEILING = "ceiling"
"""The hit rate with unlimited memory and a checkpoint at every token, even of running requests."""
# A hit that falls short by fewer tokens than this is put down to the rounding of its depth.
_ROUNDING_TOKENS = 128
# What SGLang takes for --max-running-requests under speculation.
_SPECULATING_ROWS = 48


@dataclass(frozen=True)
class Agents:
    """A closed loop, and the window in which it is measured."""

    count: int
    max_pause: float = math.inf
    seconds: float = 1800.0
    agentx: bool = False
    """Whether AgentX's rules apply, and as in its recipes two requests may run for each agent."""
    warm_up_requests: int = 10
    """Under those rules, how many requests each agent sends to warm up, after its first."""

    @property
    def warm_up_seconds(self) -> float:
        return self.seconds / 3


@dataclass(frozen=True)
class Setup:
    geometry: Geometry
    timing: Timing = field(default_factory=Timing)
    chunk_tokens: int = 8192
    page_size: int = 1
    host_memory: int = 0
    agents: Agents | None = None
    """The closed loop, or None for an open loop."""
    costs: Costs = field(default_factory=Costs)
    replicas: int = 1
    """The number of replicas, each of which has all the memory that is given."""
    gpus: int = 1
    """The GPUs of one replica."""
    host_ratio: float = 0.0
    """In place of `host_memory`, the size of each pool on the host over that on the device."""
    drafts: int = 0
    """The tokens that a decode step verifies; 0 without speculation."""
    accepted: float = 1.0
    """The mean number of tokens that a decode step yields."""
    arguments: Arguments = field(default_factory=dict)
    """The server arguments that a contestant has, unless it sets them itself."""

    @property
    def has_host(self) -> bool:
        return bool(self.host_memory or self.host_ratio)

    def total(self, memory: int) -> float:
        """The size of both tiers, if the device has `memory`."""
        return memory * (1 + self.host_ratio) + self.host_memory

    def launch(self, contestant: Contestant) -> Contestant:
        """Return `contestant` with the arguments that all have in common."""
        rows = 2 * self.agents.count if self.agents and self.agents.agentx else None
        common = {"max_running_requests": rows or (_SPECULATING_ROWS if self.drafts else None)}
        return contestant.plus(**common | self.arguments | contestant.arguments)


@dataclass(slots=True)
class Sent:
    """One request's passage through a server."""

    number: int
    index: int
    """The request's index in the trace."""
    prompt_len: int
    reusable: int
    arrived: float
    admitted: float | None = None
    first_token: float | None = None
    cached: int | None = None
    """The prompt tokens that hit, or None for a request that the memory cannot hold."""
    reason: str | None = None
    """The reason that our cache reported for the hit or miss. Stock gives none."""
    refused: bool = False
    replica: int = 0
    output_len: int = 1
    finished: float | None = None


@dataclass(frozen=True)
class Outcome:
    """What happened within the measured window."""

    served: Sequence[Sent]
    """The requests that got their first token, or were refused."""
    still_waiting: Sequence[float]
    """The seconds that each request with no first token had waited when the window ended."""
    seconds: float
    mean_queue: float
    longest_queue: int
    moved_bytes: int
    finished: Sequence[Sent] = ()
    """The requests that got their last token."""

    @classmethod
    def of(cls, sent: Sequence[Sent], start: float, end: float, moved_bytes: int) -> "Outcome":
        served, waits, changes = [], [], []
        for each in sent:
            done = each.arrived if each.refused else each.first_token
            if done is not None and start <= done <= end:
                served.append(each)
            elif (done is None or done > end) and each.arrived <= end:
                waits.append(end - each.arrived)
            left = end if each.admitted is None else min(each.admitted, end)
            if not each.refused and left > (entered := max(each.arrived, start)):
                changes += [(entered, 1), (left, -1)]
        queued = sum(-seconds * change for seconds, change in changes)
        longest = max(accumulate(change for _, change in sorted(changes)), default=0)
        seconds = end - start
        finished = [s for s in sent if s.finished is not None and start < s.finished <= end]
        mean_queue = queued / seconds if seconds else 0
        return cls(served, waits, seconds, mean_queue, longest, moved_bytes, finished)

    @property
    def cached(self) -> list[int | None]:
        return [sent.cached for sent in self.served]

    @property
    def total(self) -> int:
        return sum(filter(None, self.cached))

    @property
    def reusable_lost(self) -> int:
        """The tokens that were computed although an earlier request had them."""
        return sum(max(0, sent.reusable - (sent.cached or 0)) for sent in self.served)

    @property
    def busiest_share(self) -> float:
        """The part of the requests that went to the replica with the most."""
        counts = Counter(sent.replica for sent in self.served)
        return max(counts.values()) / len(self.served) if counts else 0.0

    @property
    def throughput(self) -> float:
        tokens = sum(sent.prompt_len for sent in self.served if not sent.refused)
        return tokens / self.seconds if self.seconds else 0.0

    def agentx_scores(self, gpus: int) -> dict[str, float]:
        """Return AgentX's throughput, and the tokens a second that nine in ten users get.

        `interactivity` counts from a reply's first token, and `e2e_interactivity` from the request.
        As in AgentX, only finished requests count.
        """
        tokens = sum(sent.prompt_len + sent.output_len for sent in self.finished)
        between, whole = [], []
        for sent in self.finished:
            assert sent.finished is not None and sent.first_token is not None
            whole.append((sent.finished - sent.arrived) / sent.output_len)
            if sent.output_len > 1:
                between.append((sent.finished - sent.first_token) / (sent.output_len - 1))
        return {
            "tokens_per_second_per_gpu": tokens / self.seconds / gpus if self.seconds else 0.0,
            "interactivity": _rate_of_nine_in_ten(between),
            "e2e_interactivity": _rate_of_nine_in_ten(whole),
        }

    def meets(self, ttft_ms: float) -> bool:
        return self.throughput > 0 and self.ttft_ms()["p90"] <= ttft_ms

    def ttft_ms(self) -> dict[str, int]:
        """Return percentiles of the time to first token, in ms.

        A request that still waits at the end of the window counts with its wait so far.
        """
        waits = [s.first_token - s.arrived for s in self.served if s.first_token is not None]
        found = np.percentile([*waits, *self.still_waiting] or [0], [50, 90, 99, 100])
        return {
            name: round(seconds * 1000)
            for name, seconds in zip(("median", "p90", "p99", "max"), found, strict=True)
        }


def _rate_of_nine_in_ten(token_seconds: Sequence[float]) -> float:
    slow = float(np.percentile(token_seconds or [0], 90))
    return 1 / slow if slow else 0.0


def summarize(memory: int, runs: dict[str, tuple[Contestant, Outcome]]) -> dict[str, Any]:
    """The findings at one memory size and load, as `--json` prints them."""
    outcomes = {name: outcome for name, (_, outcome) in runs.items()}
    hits = {
        name: [(sent.prompt_len, sent.cached or 0) for sent in outcome.served]
        for name, outcome in outcomes.items()
    }
    # In closed loop, faster contestants get further.
    furthest = max((outcome.served for outcome in outcomes.values()), key=len)
    hits[CEILING] = [(sent.prompt_len, sent.reusable) for sent in furthest]
    uncached = {name: [size - hit for size, hit in rows] or [0] for name, rows in hits.items()}
    return {
        "memory_bytes": memory,
        "hit_rate": {
            name: sum(hit for _, hit in rows) / max(1, sum(size for size, _ in rows))
            for name, rows in hits.items()
        },
        "prefilled_tokens": {name: sum(tokens) for name, tokens in uncached.items()},
        "uncached_per_request": {
            name: {"median": int(np.median(tokens)), "p90": int(np.percentile(tokens, 90))}
            for name, tokens in uncached.items()
        },
        "refused_requests": {n: o.cached.count(None) for n, o in outcomes.items()} | {CEILING: 0},
        "lost_tokens": {
            name: _losses(o) for name, o in outcomes.items() if any(s.reason for s in o.served)
        },
        "reusable_tokens_lost": {name: o.reusable_lost for name, o in outcomes.items()},
        "prompt_tokens_per_second": {name: o.throughput for name, o in outcomes.items()},
        "ttft_ms": {name: o.ttft_ms() for name, o in outcomes.items()},
        "queue": {
            name: {"mean": o.mean_queue, "max": o.longest_queue, "at_end": len(o.still_waiting)}
            for name, o in outcomes.items()
        },
        "busiest_replica_share": {name: o.busiest_share for name, o in outcomes.items()},
        "measured_requests": {name: len(o.served) for name, o in outcomes.items()},
        "measured_seconds": {name: o.seconds for name, o in outcomes.items()},
        "moved_bytes_per_request": {
            name: o.moved_bytes // max(1, len(o.served)) for name, o in outcomes.items()
        },
        "flags": {name: str(contestant) for name, (contestant, _) in runs.items()},
    }


def _losses(outcome: Outcome) -> dict[str, int]:
    """Count the prefilled tokens by reason, with each token under exactly one."""
    lost: Counter[str] = Counter()
    for sent in outcome.served:
        # A request that was overtaken in the queue may hit what a later one computed.
        reusable = max(sent.reusable, sent.cached or 0)
        lost["first_seen"] += sent.prompt_len - reusable
        missed = reusable - (sent.cached or 0)
        if sent.cached is None:
            reason = "too_long"
        elif sent.cached and missed < _ROUNDING_TOKENS:
            reason = "rounding"
        elif (reason := str(sent.reason)) in (Reason.HIT, Reason.NEW_PROMPT):
            reason = "kv_absent"
        lost[reason] += missed
    return {reason: tokens for reason, tokens in lost.most_common() if tokens}
