"""Run by test_snapshots.py: our kernels beside SGLang's own, all in Triton's interpreter.

`TRITON_INTERPRET=1 python -m tests.kernels.interpreted quick`, or `others`, prints the worst error
of each case over that of stock's snapshot, and then that of a snapshot one token short.
"""

import sys
from dataclasses import replace

import pytest
import torch

from sglang_gdn_cache.kernels import snapshots, triton_snapshots
from testbed.linear_layers import Setup
from tests.kernels import scans
from tests.kernels.interpreter import adapt_fla_kernels, capture, compute_in_bfloat16
from tests.kernels.scans import check_snapshots, graphed, one_token_short

PLAIN = Setup()
HALF = replace(PLAIN, state_dtype=torch.bfloat16)
FLASHINFER = replace(PLAIN, kernel="flashinfer")
EXACT = replace(PLAIN, deterministic=True)
GRAPH = graphed(capture)

QUICK = {
    "triton": (replace(PLAIN, unified=True), scans.MIXED),
    "flashinfer": (replace(FLASHINFER, unified=True), scans.MIXED),
    "deterministic": (EXACT, scans.ON_THE_GRID),
    "in a graph": (PLAIN, scans.ONE_SAVE, GRAPH),
}
OTHERS = {
    "fp16": (replace(PLAIN, dtype=torch.float16), scans.MIXED),
    "bf16 states": (HALF, scans.MIXED),
    "bf16 states, flashinfer": (replace(HALF, kernel="flashinfer"), scans.MIXED),
    "two layers": (replace(PLAIN, layers=2, unified=True), scans.ONE_SAVE),
    "six heads of 24": (replace(PLAIN, key_heads=2, value_heads=6, width=24), scans.ONE_SAVE),
    "heads of 128": (replace(PLAIN, width=128), scans.MIXED),
    "more saves than lanes": (PLAIN, scans.MORE_THAN_LANES),
    "flashinfer without chunk states": (FLASHINFER, scans.FIRST_CHUNK_ONLY),
    "several rows in a graph": (PLAIN, scans.MIXED, GRAPH),
    "deterministic in a graph": (EXACT, scans.ON_THE_GRID, GRAPH),
}


def check(setup, case, forward=scans.eager, **options):
    return check_snapshots(setup, *case, forward, flashinfer=scans.flashinfer_stand_in, **options)


adapt_fla_kernels()
compute_in_bfloat16()
snapshots._kernels = lambda _: triton_snapshots
for name, arguments in {"quick": QUICK, "others": OTHERS}[sys.argv[1]].items():
    print(f"{name}: {check(*arguments):.2f} times the error of stock's snapshot", flush=True)
with pytest.raises(AssertionError, match="a state errs") as caught:
    check(PLAIN, scans.ONE_SAVE, taken=one_token_short(scans.ONE_SAVE[1]))
print("One token short:", caught.value)
