"""Count the evictions that wait for a copy to the host, with unified memory and with storage.

SGLang's scheduler runs with no model, over real pools and files. Agents outgrow the device, and
each sends its next turn some steps after its answer. A CPU copies at once, so a copy is made to
stay under way for --copy-steps steps, as on a GPU. `on demand` turns the writing ahead off.
Exits with 1 unless under a tenth as many evictions wait.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from tabulate import tabulate

from sglang_gdn_cache.cli.values import count
from sglang_gdn_cache.engine.scheduler.tiers.host import HostTier
from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity
from testbed import modelless
from testbed.turns import result_of

SIZES = {"max_running_requests": 8, "max_mamba_cache_size": 64, "max_total_tokens": 32768}
SIZES |= {"context_length": 8192, "page_size": 64, "chunked_prefill_size": 512}
MODES = {
    "unified memory": {
        "enable_unified_memory": True,
        "hicache_io_backend": "kernel",
        "hicache_mem_layout": "page_first",
    },
    "storage": {"hicache_storage_backend": "file"},
}
POLICIES = "write_through", "write_back"
LONGEST, MOST_SHARE = 5000, 0.1


def forward(batch, **_):
    return result_of(torch.ones(len(batch.reqs), dtype=torch.int64))


def watch(scheduler, stack: ExitStack, counts: Counter, copy_steps: int) -> None:
    cache, check = scheduler.tree_cache, UnifiedRadixCache.writing_check
    evict, ready, seen = cache._evict, cache._count_ready_acks, {}

    def writing_check(cache, write_back=False, *more, **named):
        counts["waits"] += bool(write_back and cache.ongoing_write_through)
        check(cache, write_back, *more, **named)

    def counted_evict(*args, **kwargs):
        before, result = counts["waits"], evict(*args, **kwargs)
        counts.update({"evictions": 1, "evictions that wait": counts["waits"] > before})
        return result

    def ready_acks(queue):
        if queue is not cache.cache_controller.ack_write_queue:
            return ready(queue)
        starts = (seen.setdefault(ack.finish_event, counts["steps"]) for ack in queue)
        return sum(counts["steps"] - start >= copy_steps for start in starts)

    cache._evict, cache._count_ready_acks = counted_evict, ready_acks
    stack.enter_context(mock.patch.object(UnifiedRadixCache, "writing_check", writing_check))


def measure(flags: dict, args: argparse.Namespace) -> Counter:
    rng, counts = random.Random(0), Counter()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        variables = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": folder}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.object(Identity, "compute", return_value="0" * 32))
        flags = SIZES | modelless.HOST_TIER | {"hicache_ratio": 3} | flags
        scheduler = stack.enter_context(modelless.scheduler_with(forward, **flags))
        stack.callback(scheduler.tree_cache.shutdown)
        watch(scheduler, stack, counts, args.copy_steps)
        agents = [{"due": rng.randrange(200), "text": [], "req": None} for _ in range(args.agents)]
        while counts["turns"] < args.turns:
            for agent in agents:
                if (req := agent["req"]) is not None and req.finished():
                    agent.update(req=None, due=counts["steps"] + rng.expovariate(1 / 200))
                    counts.update(
                        turns=1, prompt=len(req.origin_input_ids), cached=req.cached_tokens
                    )
                elif req is None and agent["due"] <= counts["steps"]:
                    text = agent["text"] if len(agent["text"]) < LONGEST else []
                    agent["text"] = text + rng.choices(
                        range(2, 999), k=rng.randint(64, 320) if text else 1500
                    )
                    sampling = {"max_new_tokens": rng.randint(8, 32), "ignore_eos": True}
                    message = modelless.generate_request(str(rng.random()), agent["text"], sampling)
                    with torch.cpu.stream(scheduler.schedule_stream):
                        scheduler.process_input_requests([message])
                    agent["req"] = scheduler.waiting_queue[-1]
            scheduler.run_while(iter([True, False]).__next__)
            counts["steps"] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=count, default=24)
    parser.add_argument("--turns", type=count, default=300)
    parser.add_argument("--copy-steps", type=count, default=3)
    args, rows, worst = parser.parse_args(), [], 0.0
    logging.disable(logging.WARNING)
    for mode, flags in MODES.items():
        for policy in POLICIES:
            with mock.patch.object(HostTier, "blocks", False, create=True):
                on_demand = measure(flags | {"hicache_write_policy": policy}, args)
            ahead = measure(flags | {"hicache_write_policy": policy}, args)
            for name, counts in ("on demand", on_demand), ("ahead", ahead):
                figures = {
                    key: counts[key] for key in ("evictions", "evictions that wait", "waits")
                }
                row = {"mode": mode, "policy": policy, "copies": name} | figures
                rows.append(row | {"hit rate": counts["cached"] / counts["prompt"]})
            share = ahead["evictions that wait"] / max(on_demand["evictions that wait"], 1)
            worst = max(worst, share)
    print(tabulate(rows, "keys", "github", ".1%"))
    return int(worst >= MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
