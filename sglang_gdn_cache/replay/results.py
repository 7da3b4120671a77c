"""What a replay is given, and what it finds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sglang_gdn_cache.core.reasons import Reason
from sglang_gdn_cache.replay.contestants import Contestant
from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.timing import Timing
from sglang_gdn_cache.replay.trace import Trace

CEILING = "ceiling"
# A checkpoint falls on a grid, short of a prompt's end.
_ROUNDING_TOKENS = 128


@dataclass(frozen=True)
class Setup:
    geometry: Geometry
    timing: Timing = field(default_factory=Timing)
    chunk_tokens: int = 8192


@dataclass(frozen=True)
class Outcome:
    cached: list[int | None]
    """Each request's cached tokens; None for one that the memory cannot hold."""
    reasons: dict[int, str] = field(default_factory=dict)
    """Our cache's own account of each request."""

    @property
    def total(self) -> int:
        return sum(filter(None, self.cached))


def summarize(
    trace: Trace, memory: int, runs: dict[str, tuple[Contestant, Outcome]]
) -> dict[str, Any]:
    """The findings at one memory size, as `--json` prints them."""
    outcomes = {name: outcome for name, (_, outcome) in runs.items()}
    outcomes[CEILING] = Outcome([request.reusable for request in trace])
    prompts = np.array([request.prompt_len for request in trace])
    uncached = {
        name: prompts - [cached or 0 for cached in outcome.cached]
        for name, outcome in outcomes.items()
    }
    return {
        "memory_bytes": memory,
        "hit_rate": {name: o.total / int(prompts.sum()) for name, o in outcomes.items()},
        "prefilled_tokens": {name: int(tokens.sum()) for name, tokens in uncached.items()},
        "uncached_per_request": {
            name: {"median": int(np.median(tokens)), "p90": int(np.percentile(tokens, 90))}
            for name, tokens in uncached.items()
        },
        "refused_requests": {name: o.cached.count(None) for name, o in outcomes.items()},
        "lost_tokens": {name: _losses(trace, o) for name, o in outcomes.items() if o.reasons},
        "flags": {name: str(contestant) for name, (contestant, _) in runs.items()},
    }


def _losses(trace: Trace, outcome: Outcome) -> dict[str, int]:
    """Every prefilled token, under one reason."""
    lost: Counter[str] = Counter()
    for index, (request, cached) in enumerate(zip(trace, outcome.cached, strict=True)):
        lost["first_seen"] += request.prompt_len - request.reusable
        missed = request.reusable - (cached or 0)
        if cached is None:
            reason = "too_long"
        elif cached and missed < _ROUNDING_TOKENS:
            reason = "rounding"
        elif (reason := outcome.reasons[index]) in (Reason.HIT, Reason.NEW_PROMPT):
            reason = "kv_absent"
        lost[reason] += missed
    return {reason: tokens for reason, tokens in lost.most_common() if tokens}
