"""Time restore at Qwen3-Next's sizes, beside one flat copy of as many bytes and stock's copy.

Each state has 77,266,944 bytes and lies in SGLang's own pool, on slots drawn afresh each round.
Stock is MambaPool.copy_from. A ratio is the median of the rounds' ratios, and the JSON's top-level
ratios are the worst of the three row counts.

It runs on the GPU if there is one, else on the CPU, and needs about 6 GB there. Both stock and ours
run different code on the two. The clock is CUDA events on a GPU, and one thread's CPU time on a
CPU.
"""

import argparse
import importlib.util
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

# A GPU host may have a checkout, torch and Triton, and nothing installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sglang_gdn_cache.kernels import Restorer

LAYERS = 36
CONV, SSM = (8192, 3), (32, 128, 128)
SLOT_BYTES = LAYERS * (2 * math.prod(CONV) + 4 * math.prod(SSM))
ROW_COUNTS = (1, 4, 32)
# Two slots a row, and enough more that the flat copy fits in the SSM tensor alone.
SLOTS = 2 * max(ROW_COUNTS) + 2

Copy = Callable[[torch.Tensor, torch.Tensor], None]


def build_pool(device: str) -> tuple[list[torch.Tensor], Copy | None]:
    """Return the conv and SSM tensors, and stock's copy over them where SGLang is installed."""
    if importlib.util.find_spec("sglang") is None:
        print("SGLang is not installed, so stock is left out.", file=sys.stderr)
        conv = torch.zeros(LAYERS, SLOTS, *CONV, dtype=torch.bfloat16, device=device)
        return [conv, torch.zeros(LAYERS, SLOTS, *SSM, device=device)], None

    from sglang.srt.configs import mamba_utils
    from sglang.srt.mem_cache.memory_pool import MambaPool

    shape = mamba_utils.Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=32 * 128,
        n_groups=16,
        num_heads=32,
        head_dim=128,
        state_size=128,
        conv_kernel=4,
    )
    dtype = mamba_utils.Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    layers = list(range(LAYERS))
    pool = MambaPool(
        size=SLOTS - 1,
        spec_state_size=0,
        cache_params=mamba_utils.Mamba2CacheParams(shape=shape, layers=layers, dtype=dtype),
        mamba_layer_ids=layers,
        device=device,
    )
    return [*pool.mamba_cache.conv, pool.mamba_cache.temporal], pool.copy_from


def flat_copy(tensors: list[torch.Tensor]) -> Copy:
    """Return the fastest possible restore: one contiguous copy of as many bytes, in the pool."""
    low, high = tensors[-1].view(-1).chunk(2)

    def copy(sources: torch.Tensor, destinations: torch.Tensor) -> None:
        size = len(sources) * SLOT_BYTES // low.itemsize
        # A new, aligned place each time: like a restore, it starts with cold caches.
        start = random.randrange(0, len(low) - size + 1, 1024)
        high[start : start + size].copy_(low[start : start + size])

    return copy


def seconds(copy: Copy, sources: torch.Tensor, destinations: torch.Tensor) -> float:
    if sources.is_cuda:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # As in a server, the host runs ahead of the GPU, so this is time on the device.
        torch.cuda._sleep(5_000_000)
        start.record()
        copy(sources, destinations)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    # One thread's CPU time leaves out the time that other programs held its core.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    started = clock()
    copy(sources, destinations)
    return clock() - started


def race(copies: dict[str, Copy], rows: int, rounds: int, device: str) -> dict[str, list[float]]:
    """Time every contestant once a round, in a new order and on new slots, after a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in copies}
    for _ in range(1 + rounds):
        for name in random.sample(list(copies), len(copies)):
            slots = torch.tensor(random.sample(range(1, SLOTS), 2 * rows), device=device)
            times[name].append(seconds(copies[name], slots[:rows], slots[rows:]))
    return {name: taken[1:] for name, taken in times.items()}


def ratio(times: list[float], base: list[float]) -> float:
    """Return the median of the rounds' ratios, which cancels slow drift and ignores bursts."""
    return round(statistics.median(a / b for a, b in zip(times, base, strict=True)), 3)


def require_correct(copy: Copy, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor[:, 1].uniform_(1, 2)
    copy(*torch.tensor([[1], [SLOTS - 1]], device=tensors[0].device))
    if not all(torch.equal(tensor[:, 1], tensor[:, -1]) for tensor in tensors):
        raise SystemExit("A contestant did not copy the slot, so its time would mean nothing.")


def measure(device: str, rounds: int) -> dict:
    tensors, stock = build_pool(device)
    copies: dict[str, Copy] = {"ours": Restorer(tensors)}
    if stock:
        copies["stock"] = stock
    for copy in copies.values():
        require_correct(copy, tensors)
    copies["flat_copy"] = flat_copy(tensors)

    results = []
    for rows in ROW_COUNTS:
        print(f"Timing {rows} row(s)...", file=sys.stderr)
        # Small copies are cheap and noisy, so they get more rounds.
        times = race(copies, rows, rounds * math.isqrt(max(ROW_COUNTS) // rows), device)
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        results.append(
            {
                "rows": rows,
                **{f"{name}_ms": round(taken * 1e3, 3) for name, taken in medians.items()},
                "time_over_flat_copy": ratio(times["ours"], times["flat_copy"]),
                "speedup_over_stock": ratio(times["stock"], times["ours"]) if stock else None,
            }
        )
    return {
        "device": device,
        "device_name": torch.cuda.get_device_name()
        if device == "cuda"
        else f"CPU, {torch.get_num_threads()} thread(s)",
        "slot_bytes": SLOT_BYTES,
        "time_over_flat_copy": max(result["time_over_flat_copy"] for result in results),
        "speedup_over_stock": min(r["speedup_over_stock"] for r in results) if stock else None,
        "results": results,
    }


def print_table(records: list[dict]) -> None:
    """Print records as a table, without tabulate, which a bare GPU host lacks."""
    print(*records[0], sep="  ")
    for record in records:
        print(*(str(value).rjust(len(name)) for name, value in record.items()), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--rounds", type=int, default=9, help="at 32 rows; fewer rows get more")
    parser.add_argument(
        "--threads",
        type=int,
        default=1,
        help="for every contestant on a CPU; with more than one, the clock is wall time "
        "and needs idle cores",
    )
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    random.seed(0)
    torch.set_num_threads(args.threads)
    report = measure("cuda" if torch.cuda.is_available() else "cpu", args.rounds)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(f"Restoring states of {SLOT_BYTES:,} bytes on {report['device_name']}")
        print_table(report["results"])


if __name__ == "__main__":
    main()
