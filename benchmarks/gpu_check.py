"""Run every check that needs a GPU. A checkout, torch, Triton and pytest are enough.

It needs about 8 GB of GPU memory, and exits non-zero if a step fails or there is no GPU. Without
SGLang it skips the snapshots, the servers and stock's time. A card below sm_90 skips FlashInfer.

Restore must give the reference's bytes, with no host sync, allocation or compilation. Snapshots
must pass the checks of tests/kernels/scans.py with 6 and 32 value heads and add no sync: on both
back ends, in a CUDA graph and with deterministic inference. Against a slow forward or host transfer
on another stream, each ordering must give the right state with the engine's fence and a wrong one
without.

A sweep checks that every tile size and warp count copies correctly. If its table shows a faster
pair, set TILE_BYTES and NUM_WARPS in kernels/triton_copy.py. Restore must take at most 1.15 times
as long as a flat copy, and at most half as long as stock's copy.

Nine servers run in bf16, with CUDA graphs and heads of 128: Triton, FlashInfer and the scan in the
prefill graph, each with 6 and 32 value heads, then unified memory, a host tier, and MTP with
overlap. Each must run what was asked for. Its hits must err at most twice as much as its own
misses, and three planted faults must err more. With both pools overfilled, no step of ours may wait
for the device, and two planted waits must be found.
"""

import argparse
import importlib.util
import itertools
import random
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

MAX_TIME_OVER_FLAT_COPY = 1.15
MIN_SPEEDUP_OVER_STOCK = 2
TILE_SIZES = (4096, 8192, 16384, 32768, 65536)
WARP_COUNTS = (4, 8, 16)
ROUNDS = 15


def passes(*arguments: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def kernel_tests() -> bool:
    # The suite's shared fixtures start servers, and import what a bare host lacks.
    return passes("--noconftest", "-m", "gpu", "tests/gpu")


def sweep() -> bool:
    """Print each launch shape's time over a flat copy; every shape must also copy correctly."""
    from benchmarks import restore
    from sglang_gdn_cache.kernels import triton_copy
    from sglang_gdn_cache.kernels.layout import Layout

    tensors, _ = restore.build_pool("cuda")
    shapes = {f"{t}/{w}": (t, w) for t, w in itertools.product(TILE_SIZES, WARP_COUNTS)}
    copies: dict[str, restore.Copy] = {
        name: triton_copy.TritonCopy(Layout.of(tensors), *shape) for name, shape in shapes.items()
    }
    for copy in copies.values():
        restore.require_correct(copy, tensors)
    copies["flat"] = restore.flat_copy(tensors)

    records = {name: {"tile_bytes": t, "num_warps": w} for name, (t, w) in shapes.items()}
    for rows in restore.ROW_COUNTS:
        times = restore.race(copies, rows, ROUNDS, tensors[0].device.type)
        for name, record in records.items():
            record[f"over_flat_at_{rows}"] = restore.ratio(times[name], times["flat"])
    restore.print_table(list(records.values()))
    print(f"In use: {triton_copy.TILE_BYTES} bytes and {triton_copy.NUM_WARPS} warps.")
    return True


def benchmark() -> bool:
    from benchmarks import restore

    report = restore.measure("cuda", ROUNDS)
    restore.print_table(report["results"])
    print(
        f"Wanted: at most {MAX_TIME_OVER_FLAT_COPY} times a flat copy, "
        f"and at least {MIN_SPEEDUP_OVER_STOCK} times as fast as stock."
    )
    speedup = report["speedup_over_stock"]
    return report["time_over_flat_copy"] <= MAX_TIME_OVER_FLAT_COPY and (
        speedup is None or speedup >= MIN_SPEEDUP_OVER_STOCK
    )


def servers() -> bool:
    import torch

    # The servers size their pools by the memory that is free.
    torch.cuda.empty_cache()
    return passes("-s", "-rs", "-m", "live", "tests/live/test_half_precision.py")


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for module in "torch", "triton", "pytest":
        if importlib.util.find_spec(module) is None:
            print(f"The GPU check needs {module}: pip install {module}", file=sys.stderr)
            return 2
    import torch

    if not torch.cuda.is_available():
        print("No CUDA GPU is visible to torch, so nothing was checked.", file=sys.stderr)
        return 2

    random.seed(0)
    steps = {
        "kernels, races and syncs": kernel_tests,
        "launch-parameter sweep": sweep,
        "benchmark": benchmark,
    }
    has_sglang = importlib.util.find_spec("sglang") is not None
    if has_sglang:
        steps["servers: parity and syncs"] = servers

    print(f"Checking on {torch.cuda.get_device_name()}")
    summary, failed = [], False
    for name, step in steps.items():
        print(f"\n== {name}", flush=True)
        started = time.monotonic()
        passed = step()
        failed |= not passed
        verdict = "passed" if passed else "FAILED"
        summary.append(f"{verdict}   {name} ({time.monotonic() - started:.0f} s)")
    if not has_sglang:
        summary.append("skipped  snapshots, servers and stock's time: SGLang is not installed")
    print("", *summary, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
