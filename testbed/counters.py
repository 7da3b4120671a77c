"""Counts a scheduler's work, and times each stage of a first token, on stock and ours alike."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from sglang_gdn_cache.harness.server import Server

FILE = "GDN_COUNTERS_FILE"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_POOLS = (
    "sglang.srt.mem_cache.memory_pool.MambaPool",
    "sglang.srt.mem_cache.kv.layout.state.StateView",
)


def states_copied(batch: Any) -> int:
    """By SGLang's own snapshots in the forward of `batch`."""
    decodes = batch.forward_mode.is_decode()
    return sum(
        (batch.mamba_track_mask_cpu if decodes else batch.mamba_prefill_track_mask_cpu) or ()
    )


def states_planned(plan: Any) -> int:
    """By our restores and saves."""
    restores = sum(fill.source is not None for fill in plan.fills)
    return restores + len(plan.snapshots) + len(plan.copies)


def register() -> None:
    """A plugin. Each flush of the cache writes the counts since the last one to a file."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    counts: Counter[str] = Counter()
    stamps: dict[str, tuple[str, float]] = {}

    def enter(req: Any, stage: str) -> None:
        now = time.perf_counter()
        if (last := stamps.pop(req.rid, None)) is not None:
            counts[f"{last[0]}_ms"] += 1e3 * (now - last[1])
        if stage:
            stamps[req.rid] = stage, now

    def queued(scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
        counts["requests"] += 1
        enter(req, "queue")

    def run_batch(original: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        counts["states_copied"] += states_copied(batch)
        counts["forwards"] += 1
        if batch.forward_mode.is_decode():
            return original(scheduler, batch, *args, **kwargs)
        counts["prefill_forwards"] += 1
        counts["prefilled_tokens"] += sum(batch.extend_lens)
        for req in batch.reqs:
            enter(req, "prefill")
        result = original(scheduler, batch, *args, **kwargs)
        for req in batch.reqs:
            enter(req, "prefill" if req is batch.chunked_req else "delivery")
        return result

    def processed(_: Any, scheduler: Any, batch: Any, *__: Any) -> None:
        if not batch.forward_mode.is_decode():
            for req in batch.reqs:
                if req.output_ids:
                    enter(req, "")

    def flushed(scheduler: Any, *_: Any, **__: Any) -> None:
        from sglang_gdn_cache.engine.scheduler.slot_parts import SlotParts

        parts = SlotParts.of(scheduler.token_to_kv_pool_allocator.state)
        slot_bytes = sum(tensor[:, 0].nbytes for tensor in parts.tensors)
        counts["state_bytes_copied"] = counts.pop("states_copied", 0) * slot_bytes
        Path(os.environ[FILE]).write_text(json.dumps(counts))
        counts.clear()

    def planned(device: Any, plan: Any) -> None:
        counts["states_copied"] += states_planned(plan)

    def copied(pool: Any, sources: Any, *_: Any, **__: Any) -> None:
        counts["states_copied"] += len(sources)

    HookRegistry.register(f"{_SCHEDULER}._add_request_to_queue", queued, HookType.BEFORE)
    HookRegistry.register(f"{_SCHEDULER}.run_batch", run_batch, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.process_batch_result", processed, HookType.AFTER)
    HookRegistry.register(f"{_SCHEDULER}.flush_cache", flushed, HookType.BEFORE)
    device = "sglang_gdn_cache.engine.scheduler.device.StateDevice"
    HookRegistry.register(f"{device}.run", planned, HookType.BEFORE)
    for pool in _POOLS:
        HookRegistry.register(f"{pool}.copy_from", copied, HookType.BEFORE)


def read(server: Server, file: Path) -> dict[str, float]:
    """The counts since the last flush. Stages are means over the requests."""
    server.flush()
    counts = json.loads(file.read_text())
    requests = counts.pop("requests")
    return {key: n / requests if key.endswith("_ms") else n for key, n in counts.items()}
