"""Searches for the best setting for a load, and for the most agents that meet a target.

A search is a generator. It yields the trials that it needs, is sent their outcomes, and returns
its choice.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.results import Outcome, Setup
from sglang_gdn_cache.replay.search.contestants import (
    CAPPED,
    SPLIT,
    TUNED,
    Contestant,
    stock_settings,
)
from sglang_gdn_cache.replay.traces.trace import Trace

MAX_AGENTS = 2047
RATIOS = (0.03, 0.06, 0.1, 0.15, 0.25, 0.5, 0.9, 1.5, 2.5)
_STOCKS_RATIO = 0.9
_STATES_PER_CONTEXT = 3
_CAPS = sorted({round(1.3**step) for step in range(30)})
# Running requests leave about this much of the memory to the paused ones, at the best cap.
_PAUSED_SHARE = 0.6
# A climb stops at a step that gains less than this ratio.
_CLIMB = 1.01
# No setting can gain much on one that loses less than this part of its prompts' tokens.
_NEGLIGIBLE_LOSS = 0.003
_AGENTS_PRECISION = 1.1
# A percentile is noisy, so a miss of the target is believed only if these multiples miss it too.
_BEYOND_A_MISS = 1.25, 1.5


class Trial(NamedTuple):
    setup: Setup
    memory: int
    contestant: Contestant


class Found(NamedTuple):
    trial: Trial
    outcome: Outcome

    @property
    def merit(self) -> float:
        return self.outcome.throughput if self.trial.setup.agents else self.outcome.total

    @property
    def is_roomy(self) -> bool:
        tokens = sum(sent.prompt_len for sent in self.outcome.served)
        return (
            self.outcome.reusable_lost < _NEGLIGIBLE_LOSS * tokens and self.outcome.mean_queue < 1
        )


Search = Generator[Sequence[Trial], Sequence[Outcome | ReplayError], Found]


def search_for(name: str, trace: Trace, start: Trial, tune: bool = False) -> Search:
    """The search of the contestant `name`. With `tune`, stock's begins with a grid of settings."""
    kind = name.partition("/")[0]
    if kind in (TUNED, CAPPED):
        return _stocks_best(trace, start, tune, capped=kind == CAPPED)
    if kind == SPLIT:
        return _best_ratio(trace, start)
    return best_of(start.setup, start.memory, [start.contestant])


def best_of(setup: Setup, memory: int, contestants: Sequence[Contestant]) -> Search:
    """Find the best of those `contestants` that can be launched. Raises if none can."""
    trials = [Trial(setup, memory, contestant) for contestant in contestants]
    outcomes = yield trials
    found = [Found(t, o) for t, o in zip(trials, outcomes, strict=True) if isinstance(o, Outcome)]
    if not found:
        raise next(error for error in outcomes if isinstance(error, ReplayError))
    return max(found, key=lambda each: each.merit)


def _stocks_best(trace: Trace, start: Trial, tune: bool, capped: bool) -> Search:
    """Change one flag at a time, and keep each change that gains, in up to 25 replays."""
    setup, memory, first = start
    first = first.plus(hicache_write_policy="write_back") if setup.has_host else first
    split = first.plus(enable_unified_memory=None, mamba_full_memory_ratio=_ratio_for(trace, setup))
    settings = [first, split]
    if tune:
        kept = ("schedule_policy", "hicache_write_policy")
        common = {name: first.arguments.get(name) for name in kept}
        settings += [replace(each, router=first.router).plus(**common) for each in stock_settings()]
    try:
        best = yield from best_of(setup, memory, settings)
    except ReplayError:  # So small a share holds no request's slots.
        best = yield from best_of(
            setup, memory, [split.plus(mamba_full_memory_ratio=_STOCKS_RATIO)]
        )
    if best.is_roomy:
        return best
    best = yield from _climb_ratio(best)
    if capped:
        on_device, in_all = (contexts_in(trace, setup, m) for m in (memory, setup.total(memory)))
        cap = min(on_device, in_all * (1 - _PAUSED_SHARE))
        uncapped, best = best, (yield from _climb(best, "max_running_requests", _CAPS, cap))
        if best.merit > uncapped.merit * _CLIMB:
            # The split was chosen while everything missed, so choose it again, and then the cap.
            cap = best.trial.contestant.arguments["max_running_requests"]
            again = [each.plus(max_running_requests=cap) for each in (first, split)]
            best = yield from best_of(setup, memory, [best.trial.contestant, *again])
            best = yield from _climb_ratio(best)
            best = yield from _climb(best, "max_running_requests", _CAPS, cap)
    changes: list[dict[str, Any]] = [{"radix_eviction_policy": None}]
    if any(request.shared > trace[request.source].prompt_len for request in trace):
        changes.append({"hybrid_cache_checkpoints_level": None})
    if setup.has_host:
        others = ("write_through_selective", "write_through")[: 1 + tune]
        changes += [{"hicache_write_policy": policy} for policy in others]
    for change in changes:
        best = yield from _better(best, change)
    return best


def _best_ratio(trace: Trace, start: Trial) -> Search:
    ratios = _ratio_for(trace, start.setup), _STOCKS_RATIO
    settings = [start.contestant.plus(mamba_full_memory_ratio=ratio) for ratio in ratios]
    best = yield from best_of(start.setup, start.memory, settings)
    return (yield from _climb_ratio(best))


def _climb_ratio(best: Found) -> Search:
    """Climb from the pools' ratio, unless the setting has unified memory and so none."""
    ratio = best.trial.contestant.arguments.get("mamba_full_memory_ratio")
    return (yield from _climb(best, "mamba_full_memory_ratio", RATIOS, ratio)) if ratio else best


def _better(best: Found, change: dict[str, Any]) -> Search:
    setup, memory, contestant = best.trial
    return best_of(setup, memory, [contestant, contestant.plus(**change)])


def _climb(best: Found, name: str, values: Sequence[float], near: float) -> Search:
    """Try the value of an argument that is nearest `near`, and go on either way while it gains."""
    start = values.index(_nearest(values, near))
    setup, memory, base = best.trial
    tried: dict[int, Found] = {}
    for way in range(start, len(values)), range(start, -1, -1):
        for at in way:
            try:
                tried[at] = yield from best_of(setup, memory, [base.plus(**{name: values[at]})])
            except ReplayError:
                break
            if at != start and tried[at].merit <= tried[at - way.step].merit * _CLIMB:
                break
        if max(tried, key=lambda at: tried[at].merit, default=start) != start:
            break
    return max(best, *tried.values(), key=lambda each: each.merit) if tried else best


def most_agents(
    trace: Trace,
    setup: Setup,
    memory: int,
    ttft_ms: float,
    search: Callable[[Setup], Search],
    limit: int = MAX_AGENTS,
) -> Search:
    """Find the most agents up to `limit`, within a tenth, whose 90th percentile meets `ttft_ms`.

    If no number meets it, return the trial with one agent.
    """
    assert setup.agents is not None
    count: int | None = min(max(1, round(contexts_in(trace, setup, setup.total(memory)))), limit)
    tried: dict[int, Found] = {}
    while count is not None:
        tried[count] = yield from search(replace(setup, agents=replace(setup.agents, count=count)))
        fits = max((n for n, found in tried.items() if found.outcome.meets(ttft_ms)), default=0)
        count = _next_count(fits, sorted(n for n in tried if n > fits), limit)
    return tried[fits or min(tried)]


def _next_count(fits: int, misses: list[int], limit: int) -> int | None:
    if not misses:
        return min(2 * fits, limit) if fits < limit else None
    if misses[0] > max(fits + 1, fits * _AGENTS_PRECISION):
        return (fits + misses[0]) // 2
    for factor in _BEYOND_A_MISS:
        count = min(math.ceil(fits * factor), limit)
        if count > fits and not any(abs(count - n) <= count * 0.05 for n in misses):
            return count
    return None


def contexts_in(trace: Trace, setup: Setup, memory: float) -> float:
    """How many contexts of the trace's mean length the memory holds."""
    tokens = sum(request.prompt_len + request.output_len for request in trace) / len(trace)
    return memory / (tokens * setup.geometry.token_bytes + setup.geometry.state_bytes)


def _ratio_for(trace: Trace, setup: Setup) -> float:
    share = contexts_in(trace, setup, setup.geometry.state_bytes)
    return _nearest(RATIOS, (_STATES_PER_CONTEXT + setup.drafts) * share / (1 - share))


def _nearest(values: Sequence[float], near: float) -> float:
    return min(values, key=lambda value: abs(math.log(value / near)))
