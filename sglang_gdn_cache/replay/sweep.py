"""Runs many replays side by side, under one progress bar."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch
from tqdm import tqdm

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.contestants import Contestant
from sglang_gdn_cache.replay.results import Outcome, Setup, summarize
from sglang_gdn_cache.replay.run import replay
from sglang_gdn_cache.replay.trace import Trace

_worker: dict[str, Any] = {}


def sweep(
    trace: Trace,
    setup: Setup,
    memories: Sequence[int],
    contestants: dict[str, Sequence[Contestant]],
    jobs: int,
) -> list[dict[str, Any]]:
    """A summary for each memory size. A name with several settings gets the best of them."""
    tasks = [
        (memory, name, contestant)
        for memory in memories
        for name, settings in contestants.items()
        for contestant in settings
    ]
    best: dict[int, dict[str, tuple[Contestant, Outcome]]] = {memory: {} for memory in memories}
    outcomes = _run_all(trace, setup, [(memory, c) for memory, _, c in tasks], jobs)
    for (memory, name, contestant), outcome in zip(tasks, outcomes, strict=True):
        if name not in best[memory] or outcome.total > best[memory][name][1].total:
            best[memory][name] = contestant, outcome
    return [summarize(trace, memory, runs) for memory, runs in best.items()]


def _run_all(
    trace: Trace, setup: Setup, tasks: list[tuple[int, Contestant]], jobs: int
) -> Iterator[Outcome]:
    # Forked workers inherit the trace and the import of SGLang, which takes seconds.
    context = multiprocessing.get_context("fork")
    done = context.RawArray("q", len(tasks))
    with ProcessPoolExecutor(min(jobs, len(tasks)), context, _start, (trace, setup, done)) as pool:
        futures = [pool.submit(_run, number, *task) for number, task in enumerate(tasks)]
        try:
            total = len(trace) * len(tasks)
            with tqdm(desc="replay", total=total, unit="req", leave=False, disable=None) as bar:
                for future in futures:
                    while not wait([future], timeout=0.25).done:
                        bar.update(sum(done) - bar.n)
                    yield future.result()
        except BrokenProcessPool as error:
            raise ReplayError("A replay was killed, perhaps for memory. Lower --jobs.") from error
        finally:
            pool.shutdown(cancel_futures=True)


def _start(trace: Trace, setup: Setup, done: Any) -> None:
    torch.set_num_threads(1)
    _worker.update(trace=trace, setup=setup, done=done)


def _run(number: int, memory: int, contestant: Contestant) -> Outcome:
    def progress() -> None:
        _worker["done"][number] += 1

    return replay(_worker["trace"], _worker["setup"], memory, contestant, progress)
