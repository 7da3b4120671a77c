"""Everything that needs a GPU, in one command. A checkout, torch, Triton and pytest are enough."""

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
