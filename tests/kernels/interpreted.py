"""Run by test_segments.py: segments over SGLang's own Triton scan, in Triton's interpreter."""

import contextlib
import sys

import pytest
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h
from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule
from triton.runtime.autotuner import Autotuner

from tests.kernels.scans import CASES, check_segments


def scan(q, k, v, g, beta, *, ssm_states, cache_indices, query_start_loc, **tables):
    return chunk_gated_delta_rule(
        *(q, k, v, g, beta),
        initial_state=ssm_states,
        initial_state_indices=cache_indices,
        cu_seqlens=query_start_loc,
        use_qk_l2norm_in_kernel=True,
        **tables,
    )


torch.cpu.device = contextlib.nullcontext
Autotuner._bench = lambda *_, **__: [0, 0, 0]
# Compiled, a loop's index is a tensor.
chunk_delta_h.range = lambda *bounds: (tl.full((), i, tl.int32) for i in range(*bounds))
# The interpreter patches `tl.exp`, but not an alias taken at import.
for name, module in list(sys.modules.items()):
    if ".attention.fla." in name:
        for alias in {"exp", "exp2"} & vars(module).keys():
            setattr(module, alias, lambda x, alias=alias: getattr(tl, alias)(x))
for lengths, ends in CASES:
    check_segments(scan, lengths, ends, dtype=torch.float16)
with pytest.raises(AssertionError):
    check_segments(scan, [70], [(0, 65)], taken=[(0, 64)], dtype=torch.float16)
