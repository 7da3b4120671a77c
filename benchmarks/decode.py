"""Paged decode with rows that stop at different steps: scheduler time, fences and state copies.

Each contestant is SGLang's own scheduler loop, with overlap and a forward that only stops rows.
The page size is 64 by default.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest import mock

import numpy as np
import torch
from tabulate import tabulate

from sglang_gdn_cache.engine.scheduler.device import StateDevice
from sglang_gdn_cache.harness.command import positive
from testbed import counters
from testbed.modelless import VOCAB_SIZE, generate_request, scheduler_with
from testbed.pairs import paired
from testbed.turns import CONTESTANTS, STOCK_SLOTS_PER_REQUEST, result_of, take_turns

BATCHES = 26, 256
PROMPTS, REPLIES = (100, 400), (32, 600)
STOP = 0
MEASURES = "seconds", "fences", "states_copied"


class Load:
    """A round prefills a full batch, and then measures its decode until the last row stops."""

    def __init__(self, batch):
        self.scheduler, self.counts = None, Counter()
        self._batch, self._rng, self._ids = batch, np.random.default_rng(0), count()
        self._stops = {}

    def forward(self, batch, **_):
        tokens = torch.ones(len(batch.reqs), dtype=torch.int64)
        for req in self._stops.pop(self.scheduler.forward_ct, ()):
            tokens[batch.reqs.index(req)] = STOP
        if batch.forward_mode.is_decode():
            self.counts.update(tokens=len(tokens), states_copied=counters.states_copied(batch))
        return result_of(tokens)

    def round(self):
        scheduler, table = self.scheduler, self.scheduler.req_to_token_pool
        self.counts.clear()
        sampling = {"max_new_tokens": 2 * REPLIES[1], "stop_token_ids": [STOP]}
        for length in self._rng.integers(*PROMPTS, self._batch):
            prompt = self._rng.integers(2, VOCAB_SIZE, length).tolist()
            scheduler.inbox.append(generate_request(str(next(self._ids)), prompt, sampling))
        scheduler.run_while(lambda: len(scheduler.running_reqs) < self._batch)
        settled = scheduler.forward_ct + 2
        scheduler.run_while(lambda: scheduler.forward_ct < settled)
        self._stops = defaultdict(list)
        for req in sorted(scheduler.running_reqs, key=lambda req: int(req.rid)):
            self._stops[settled + int(self._rng.integers(*REPLIES))].append(req)
        # A state that the decodes so far have reached may be copied by the next one.
        self.counts = Counter(states_copied=self.counts["states_copied"])
        seconds = time.thread_time()
        scheduler.run_while(lambda: table.available_size() < table.size)
        self.counts["seconds"] = time.thread_time() - seconds
        return {name: self.counts[name] / self.counts["tokens"] for name in MEASURES}


@contextmanager
def loaded(batch, page, who):
    load, run = Load(batch), StateDevice.run
    slots = 2 * STOCK_SLOTS_PER_REQUEST * batch

    def counted_run(device, plan):
        load.counts["states_copied"] += len(plan.copies)
        run(device, plan)

    with (
        mock.patch.object(StateDevice, "run", counted_run),
        scheduler_with(
            load.forward,
            **CONTESTANTS[who],
            counted_kv=True,
            page_size=page,
            max_running_requests=batch,
            max_mamba_cache_size=slots,
            max_total_tokens=4096 * slots,
            context_length=4096,
        ) as load.scheduler,
    ):
        # Both sides pay SGLang's own barrier, where it has one.
        load.scheduler.schedule_stream.wait_stream = lambda _: load.counts.update(fences=1)
        yield load


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=10)
    parser.add_argument("--page-size", type=positive, default=64)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()
    rows = []
    for batch in BATCHES:
        found = take_turns(partial(loaded, batch, args.page_size), args.rounds, f"{batch} rows")
        for measure in MEASURES:
            values = {who: [turn[measure] for turn in turns] for who, turns in found.items()}
            row = {"rows": batch, "per 1,000 tokens": measure}
            row |= {who: 1000 * float(np.mean(each)) for who, each in values.items()}
            rows.append(row | {"ours / stock": paired(values["ours"], values["stock"])})
    cells = [row | {"ours / stock": str(row["ours / stock"])} for row in rows]
    print(json.dumps(rows, indent=2) if args.json else tabulate(cells, "keys", floatfmt=".4g"))


if __name__ == "__main__":
    main()
