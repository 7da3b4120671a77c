"""Runs many replays side by side, under one progress bar."""

import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.results import Outcome, Setup, summarize
from sglang_gdn_cache.replay.search.contestants import CAPPED, Contestant
from sglang_gdn_cache.replay.search.searches import (
    Found,
    Search,
    Trial,
    best_cap,
    best_of,
    most_agents,
)
from sglang_gdn_cache.replay.simulation.run import replay
from sglang_gdn_cache.replay.traces.trace import Trace

_worker: dict[str, Any] = {}


def sweep(
    trace: Trace,
    setup: Setup,
    memories: Sequence[int],
    contestants: Mapping[str, Sequence[Contestant]],
    jobs: int,
    ttft_ms: float | None = None,
) -> list[dict[str, Any]]:
    """Replay each contestant at each memory size, and return a summary for each size.

    A contestant with several settings gets the best of them. With `ttft_ms`, each contestant runs
    the most agents for which its 90th percentile of time to first token is within that.
    """

    def search(name: str, memory: int, setup: Setup) -> Search:
        tuning = best_of(setup, memory, contestants[name])
        return best_cap(trace, setup, memory, tuning) if name == CAPPED else tuning

    searches = [
        search(name, memory, setup)
        if ttft_ms is None
        else most_agents(trace, setup, memory, ttft_ms, partial(search, name, memory))
        for memory in memories
        for name in contestants
    ]
    choices = iter(run_searches(trace, searches, jobs))
    summaries = []
    for memory in memories:
        found = {name: next(choices) for name in contestants}
        summary = summarize(memory, {n: (f.trial.contestant, f.outcome) for n, f in found.items()})
        if ttft_ms is not None:
            summary["agents_that_fit"] = {
                name: trial.setup.agents.count * outcome.meets(ttft_ms)
                for name, (trial, outcome) in found.items()
                if trial.setup.agents
            }
        summaries.append(summary)
    return summaries


def run_searches(trace: Trace, searches: Sequence[Search], jobs: int) -> list[Found]:
    """Run `searches` in `jobs` processes, and return their choices. Equal trials run once."""
    # Forked workers inherit the trace and the import of SGLang, which takes seconds.
    context = multiprocessing.get_context("fork")
    done = context.Value("d", 0.0)
    futures: dict[str, Future[Outcome]] = {}
    choices: dict[Search, Found] = {}
    pool = ProcessPoolExecutor(jobs, context, _start, (trace, done))

    def submit(trials: Sequence[Trial]) -> list[Future[Outcome]]:
        for trial in trials:
            if repr(trial) not in futures:
                futures[repr(trial)] = pool.submit(_run, trial)
        return [futures[repr(trial)] for trial in trials]

    try:
        asked = {search: submit(next(search)) for search in searches}
        shape = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}]"
        with tqdm(desc="replays", total=1, bar_format=shape, leave=False, disable=None) as bar:
            while asked:
                wait([f for f in futures.values() if not f.done()], 0.25, "FIRST_COMPLETED")
                bar.total = len(futures)
                bar.update(min(done.value, bar.total) - bar.n)
                for search in [s for s, trials in asked.items() if all(f.done() for f in trials)]:
                    try:
                        asked[search] = submit(search.send([f.result() for f in asked.pop(search)]))
                    except StopIteration as end:
                        choices[search] = end.value
    except BrokenProcessPool as error:
        raise ReplayError("A replay was killed, perhaps for memory. Lower --jobs.") from error
    finally:
        pool.shutdown(cancel_futures=True)
    return [choices[search] for search in searches]


def _start(trace: Trace, done: Any) -> None:
    torch.set_num_threads(1)
    _worker.update(trace=trace, done=done)


def _run(trial: Trial) -> Outcome:
    reported = 0.0

    def progress(part: float) -> None:
        nonlocal reported
        with _worker["done"].get_lock():
            _worker["done"].value += part - reported
        reported = part

    outcome = replay(_worker["trace"], *trial, progress)
    progress(1)
    return outcome
