"""Run by test_segments.py: segments over SGLang's own Triton scan, in Triton's interpreter."""

import pytest
import torch
from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule

from tests.kernels.interpreter import adapt_fla_kernels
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


adapt_fla_kernels()
for lengths, ends in CASES:
    check_segments(scan, lengths, ends, dtype=torch.float16)
with pytest.raises(AssertionError):
    check_segments(scan, [70], [(0, 65)], taken=[(0, 64)], dtype=torch.float16)
