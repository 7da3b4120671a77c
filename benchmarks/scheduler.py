"""The scheduler's CPU time per step, with our cache, stock's default and stock's eager level.

Each contestant is SGLang's own scheduler loop in a process of its own, with a forward that does
nothing. They take turns, and the state pool is full, so that every save evicts.
"""

import argparse
import json
import statistics
import time
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from sglang_gdn_cache.harness.command import positive
from testbed.modelless import VOCAB_SIZE, generate_request, scheduler_with
from testbed.pairs import paired
from testbed.turns import CONTESTANTS, STOCK_SLOTS_PER_REQUEST, result_of, take_turns


class Size(NamedTuple):
    batch: int
    checkpoints: int
    prompt: int


SIZES = {"tenth": Size(26, 1_000, 10_000), "large": Size(256, 10_000, 100_000)}
REPLY_TOKENS = 64
SHORT_PROMPT = 500
# Longer than what a fork shares, so that any filler might lie below it.
FILLER_PROMPT = 320
PHASES = (
    "decode",
    "long prompt, miss",
    "long prompt, hit",
    "short prompt, miss",
    "short prompt, fork",
)
OVERALL = "all of these"


def no_forward(batch, **_):
    return result_of(torch.ones(len(batch.reqs), dtype=torch.int64))


class Load:
    """All rows but one decode over a long document. The last row serves the measured requests."""

    def __init__(self, scheduler, size, background_tokens):
        self._scheduler, self._size = scheduler, size
        self._rng, self._ids = np.random.default_rng(0), count()
        slots = scheduler.token_to_kv_pool_allocator.state_slots.size
        self._serve(*(self._request(self._text(FILLER_PROMPT)) for _ in range(slots)))
        document = self._text(size.prompt)
        self._serve(self._request(document))
        for _ in range(size.batch - 1):
            scheduler.inbox.append(self._request(document + self._text(16), background_tokens))
        scheduler.run_while(lambda: len(scheduler.running_reqs) < size.batch - 1)
        self._decode(2)

    def round(self):
        """The CPU seconds and the steps of each phase."""
        prompt, opening = self._text(self._size.prompt), self._text(SHORT_PROMPT // 2)
        long = self._request(prompt)
        short, fork = (self._request(opening + self._text(SHORT_PROMPT // 2)) for _ in range(2))
        follow_up = self._request(prompt + self._text(SHORT_PROMPT))
        work = (
            lambda: self._decode(REPLY_TOKENS),
            lambda: self._serve(long),
            lambda: self._serve(follow_up),
            lambda: self._serve(short),
            lambda: self._serve(fork),
        )
        phases = {name: self._timed(task) for name, task in zip(PHASES, work, strict=True)}
        if phases["long prompt, hit"][1] > 3:
            raise RuntimeError("The follow-up prompt missed, so its time is not that of a hit.")
        if len(self._scheduler.running_reqs) != self._size.batch - 1:
            raise RuntimeError("The background requests did not all keep running.")
        return phases | {OVERALL: tuple(map(sum, zip(*phases.values(), strict=True)))}

    def _timed(self, task):
        steps, seconds = self._scheduler.forward_ct, time.thread_time()
        task()
        return time.thread_time() - seconds, self._scheduler.forward_ct - steps

    def _text(self, length):
        return self._rng.integers(2, VOCAB_SIZE, length).tolist()

    def _request(self, prompt, new_tokens=1):
        sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
        return generate_request(str(next(self._ids)), prompt, sampling)

    def _serve(self, *requests):
        scheduler, table = self._scheduler, self._scheduler.req_to_token_pool
        free_rows = table.available_size()
        scheduler.inbox += requests
        scheduler.run_while(
            lambda: scheduler.inbox or scheduler.waiting_queue or table.available_size() < free_rows
        )

    def _decode(self, steps):
        last = self._scheduler.forward_ct + steps
        self._scheduler.run_while(lambda: self._scheduler.forward_ct < last)


@contextmanager
def loaded(size, page, rounds, who):
    reply = (rounds + 2) * (REPLY_TOKENS + 8)
    slots = size.checkpoints + STOCK_SLOTS_PER_REQUEST * size.batch
    with scheduler_with(
        no_forward,
        **CONTESTANTS[who],
        counted_kv=True,
        page_size=page,
        max_running_requests=size.batch,
        max_mamba_cache_size=slots,
        max_total_tokens=(size.batch + rounds) * (size.prompt + reply) + 2 * FILLER_PROMPT * slots,
        context_length=size.prompt + reply + 2 * SHORT_PROMPT,
    ) as scheduler:
        yield Load(scheduler, size, reply)


def summary(times, phase):
    """Ratios are of a phase's whole time, so an extra step counts against whoever takes it."""
    seconds = {who: [turn[phase][0] for turn in turns] for who, turns in times.items()}
    steps = {who: times[who][-1][phase][1] for who in times}
    return {
        "steps": steps,
        "us_per_step": {who: 1e6 * statistics.median(seconds[who]) / steps[who] for who in times},
        "ours_over": {who: paired(seconds["ours"], seconds[who]) for who in ("stock", "eager")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=30)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--page-sizes", nargs="+", type=positive, default=(1, 64))
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()
    results = []
    for name in args.sizes:
        for page in args.page_sizes:
            load = partial(loaded, SIZES[name], page, args.rounds)
            times = take_turns(load, args.rounds, f"{name}, page size {page}")
            results += [
                {"size": name, "page": page, "phase": phase, **summary(times, phase)}
                for phase in (*PHASES, OVERALL)
            ]
    if args.json:
        print(json.dumps(results, indent=2))
        return
    rows = [
        (
            *(row[key] for key in ("size", "page", "phase")),
            row["steps"]["ours"],
            *row["us_per_step"].values(),
            *map(str, row["ours_over"].values()),
        )
        for row in results
    ]
    times = (f"{who}, us/step" for who in CONTESTANTS)
    headers = ("size", "page", "phase", "steps", *times, "ours / stock", "ours / eager")
    print(tabulate(rows, headers, floatfmt=",.0f"))


if __name__ == "__main__":
    main()
