"""Searches for the best setting, the best cap on running requests, and the most agents.

A search is a generator. It yields the trials that it needs, is sent their outcomes, and returns
its choice.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sglang_gdn_cache.replay.results import Outcome, Setup
from sglang_gdn_cache.replay.search.contestants import Contestant
from sglang_gdn_cache.replay.traces.trace import Trace

MAX_AGENTS = 2047
_CAP_STEP = 1.25
# Running requests leave about this much of the memory to the paused ones, at the best cap.
_PAUSED_SHARE = 0.6
# The search for a cap stops at a step that gains less than this ratio.
_CLIMB = 1.02
_AGENTS_PRECISION = 1.1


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


Search = Generator[Sequence[Trial], Sequence[Outcome], Found]


def best_of(setup: Setup, memory: int, contestants: Sequence[Contestant]) -> Search:
    trials = [Trial(setup, memory, contestant) for contestant in contestants]
    return max(map(Found, trials, (yield trials)), key=lambda found: found.merit)


def best_cap(trace: Trace, setup: Setup, memory: int, tuning: Search) -> Search:
    """Find the best `--max-running-requests` under `lpm` for the setting that `tuning` finds.

    The search climbs in steps of a quarter, and takes three to five replays.
    """
    assert setup.agents is not None
    base, agents = (yield from tuning).trial.contestant, setup.agents.count

    def at(cap: int) -> Search:
        capped = base.plus(schedule_policy="lpm", max_running_requests=cap)
        return best_of(setup, memory, [capped])

    fit = contexts_in(trace, setup, memory + setup.host_memory)
    # With memory to spare, a cap can only get in the way.
    start = agents if fit > agents else max(1, round(fit * (1 - _PAUSED_SHARE)))
    best = yield from at(start)
    for factor in (_CAP_STEP, 1 / _CAP_STEP):
        cap, before = start, best
        while 1 <= (cap := _stepped(cap, factor)) <= agents:
            found = yield from at(cap)
            gains = found.merit > best.merit * _CLIMB
            best = max(best, found, key=lambda each: each.merit)
            if not gains:
                break
        if best is not before:
            break
    return best


def most_agents(
    trace: Trace, setup: Setup, memory: int, ttft_ms: float, search: Callable[[Setup], Search]
) -> Search:
    """Find the most agents, within a tenth, whose 90th percentile meets `ttft_ms`.

    If no number meets it, return the trial with one agent.
    """
    assert setup.agents is not None
    count = min(max(1, round(contexts_in(trace, setup, memory + setup.host_memory))), MAX_AGENTS)
    fits, fails, best = 0, MAX_AGENTS + 1, None
    while fails > max(fits + 1, fits * _AGENTS_PRECISION):
        found = yield from search(replace(setup, agents=replace(setup.agents, count=count)))
        if found.outcome.meets(ttft_ms):
            fits, best = count, found
        else:
            fails = count
        count = min(2 * fits, MAX_AGENTS) if fails > MAX_AGENTS else (fits + fails) // 2
    return best or found


def contexts_in(trace: Trace, setup: Setup, memory: int) -> float:
    """How many contexts of the trace's mean length the memory holds."""
    tokens = sum(request.prompt_len + request.output_len for request in trace) / len(trace)
    return memory / (tokens * setup.geometry.token_bytes + setup.geometry.state_bytes)


def _stepped(cap: int, factor: float) -> int:
    return max(cap + 1, round(cap * factor)) if factor > 1 else min(cap - 1, round(cap * factor))
