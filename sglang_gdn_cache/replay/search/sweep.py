"""Runs many replays side by side, under one progress bar."""

import gc
import math
import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.results import Outcome, Setup, summarize
from sglang_gdn_cache.replay.search.contestants import Contestant
from sglang_gdn_cache.replay.search.searches import (
    MAX_AGENTS,
    Found,
    Search,
    Trial,
    most_agents,
    search_for,
)
from sglang_gdn_cache.replay.simulation.run import replay
from sglang_gdn_cache.replay.traces.trace import Trace

Result = Outcome | ReplayError
"""An outcome, or why the trial's setting cannot be launched."""

_worker: dict[str, Any] = {}


def sweep(
    trace: Trace,
    setup: Setup,
    memories: Sequence[int],
    contestants: Mapping[str, Contestant],
    jobs: int,
    ttft_ms: float | None = None,
    agents: Sequence[int] = (),
    tune: bool = False,
) -> list[dict[str, Any]]:
    """Replay each contestant, and return a summary for each memory size and number of `agents`.

    With `ttft_ms`, each contestant runs the most agents for which its 90th percentile of time to
    first token is within that, and the summary says how many GPUs all the `agents` need.
    """

    def tuned(name: str, memory: int, setup: Setup) -> Search:
        return search_for(name, trace, Trial(setup, memory, contestants[name]), tune)

    def search(name: str, memory: int, count: int | None) -> Search:
        if ttft_ms is not None:
            limit = min(count or MAX_AGENTS, MAX_AGENTS)
            return most_agents(trace, setup, memory, ttft_ms, partial(tuned, name, memory), limit)
        return tuned(name, memory, _with_agents(setup, count))

    counts: Sequence[int | None] = agents or (None,)
    cells = [(memory, count) for memory in memories for count in counts]
    searches = [search(name, *cell) for cell in cells for name in contestants]
    chosen, tried = run_searches(trace, searches, jobs)
    choices, summaries = iter(chosen), []
    for memory, count in cells:
        found = {name: next(choices) for name in contestants}
        runs = {n: (f.trial.setup.launch(f.trial.contestant), f.outcome) for n, f in found.items()}
        summary = summarize(memory, runs) | {"agents": count}
        if setup.agents:
            summary["agentx"] = {n: f.outcome.agentx_scores(setup.gpus) for n, f in found.items()}
        if ttft_ms is not None:
            summary |= _capacity(found, ttft_ms, count)
        elif setup.agents:
            summary["stock_trials"] = [
                outcome.agentx_scores(setup.gpus) | {"flags": str(trial.contestant)}
                for trial, outcome in tried
                if trial[:2] == (_with_agents(setup, count), memory)
                and not trial.contestant.options
            ]
        summaries.append(summary)
    return summaries


def _with_agents(setup: Setup, count: int | None) -> Setup:
    return (
        replace(setup, agents=replace(setup.agents, count=count))
        if setup.agents and count
        else setup
    )


def _capacity(found: Mapping[str, Found], ttft_ms: float, agents: int | None) -> dict[str, Any]:
    fit, gpus = {}, {}
    for name, ((setup, *_), outcome) in found.items():
        assert setup.agents is not None
        fit[name] = setup.agents.count * outcome.meets(ttft_ms)
        gpus[name] = math.ceil(agents / fit[name]) * setup.gpus if agents and fit[name] else None
    return {"agents_that_fit": fit} | ({"gpus_needed": gpus} if agents else {})


def run_searches(
    trace: Trace, searches: Sequence[Search], jobs: int
) -> tuple[list[Found], list[Found]]:
    """Run `searches` in `jobs` processes, and return their choices and all that they tried.

    Equal trials run once.
    """
    # Forked workers inherit the trace and the import of SGLang, which takes seconds.
    context = multiprocessing.get_context("fork")
    done = context.Value("d", 0.0)
    futures: dict[str, Future[Result]] = {}
    submitted: list[Trial] = []
    choices: dict[Search, Found] = {}
    pool = ProcessPoolExecutor(jobs, context, _start, (trace, done))

    def submit(trials: Sequence[Trial]) -> list[Future[Result]]:
        for trial in trials:
            if repr(trial) not in futures:
                futures[repr(trial)] = pool.submit(_run, trial)
                submitted.append(trial)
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
    results = ((trial, futures[repr(trial)].result()) for trial in submitted)
    tried = [Found(trial, result) for trial, result in results if isinstance(result, Outcome)]
    return [choices[search] for search in searches], tried


def _start(trace: Trace, done: Any) -> None:
    gc.freeze()  # Or each collection would walk, and so copy, all that the fork inherited.
    torch.set_num_threads(1)
    _worker.update(trace=trace, done=done)


def _run(trial: Trial) -> Result:
    reported = 0.0

    def progress(part: float) -> None:
        nonlocal reported
        with _worker["done"].get_lock():
            _worker["done"].value += part - reported
        reported = part

    try:
        return replay(_worker["trace"], *trial, progress)
    except ReplayError as error:
        return error
    finally:
        gc.collect()  # The replay's tree is a cycle, and can take gigabytes.
        progress(1)
