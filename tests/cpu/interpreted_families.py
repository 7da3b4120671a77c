"""Run by test_against_triton.py: the Mamba2 and KDA stand-ins beside SGLang's kernels.

The interpreter cannot run Mamba2's decode, whose mask is broadcast from a scalar. Nor can it
multiply in bfloat16, as KDA's prefill does past a row's 16th token.
"""

import copy

import torch
from sglang.kernels.ops.attention.fla import fused_recurrent
from sglang.kernels.ops.attention.fla import kda as kda_kernels
from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
    fused_sigmoid_gating_delta_rule_update,
)
from sglang.kernels.ops.mamba.triton_ops import mamba_chunk_scan_combined
from sglang.srt.layers.attention.mamba.mamba2_metadata import Mamba2Metadata

from sglang_gdn_cache.cpu import kda, state_space
from tests.kernels.interpreter import adapt_fla_kernels


def compare(kernel, stand_in, *args, results=True, **kwargs):
    outcomes = []
    for function in (kernel, stand_in):
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        result = function(*own_args, **own_kwargs)
        tensors = [x for x in (*own_args, *own_kwargs.values()) if torch.is_tensor(x)]
        outcomes.append((tensors, result if results else None))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


adapt_fla_kernels()
torch.manual_seed(0)

A, D, dt_bias = -torch.rand(2) / 8, *torch.randn(2, 2)
starts = torch.tensor([0, 5, 16, 60], dtype=torch.int32)
indices, offsets = Mamba2Metadata._query_start_loc_to_chunk_indices_offsets(starts, 16, 60)
for warm in (True, False):
    compare(
        mamba_chunk_scan_combined,
        state_space.extend,
        *(torch.randn(1, 60, 2, 16), torch.randn(1, 60, 2), A, *torch.randn(2, 1, 60, 1, 16)),
        chunk_size=16,
        D=D,
        dt_bias=dt_bias,
        seq_idx=torch.arange(3, dtype=torch.int32).repeat_interleave(starts.diff())[None],
        chunk_indices=indices if warm else None,
        chunk_offsets=offsets if warm else None,
        cu_seqlens=starts,
        initial_states=torch.randn(3, 2, 16, 16) if warm else None,
        return_varlen_states=True,
        return_track_states=True,
        track_seq_idx=torch.tensor([1, 2]),
        track_end_locs=torch.tensor([9, 37]),
        dt_softplus=True,
        out=torch.zeros(1, 60, 2, 16),
        state_dtype=torch.float32,
    )

gates = {"A_log": torch.randn(2) - 3, "dt_bias": torch.randn(32), "use_qk_l2norm_in_kernel": True}
pool = torch.randn(5, 2, 16, 16)
compare(
    fused_recurrent.fused_recurrent_kda_packed_decode,
    kda.packed_decode,
    mixed_qkv=torch.randn(4, 96),
    a=torch.randn(4, 32),
    b=torch.randn(4, 2),
    **gates,
    scale=0.25,
    initial_state=pool,
    out=torch.ones(4, 1, 2, 16),
    ssm_state_indices=torch.tensor([3, -1, 1, 0]),
    results=False,
)
compare(
    fused_sigmoid_gating_delta_rule_update,
    kda.verify,
    **dict(zip("qkv", torch.randn(3, 1, 4, 2, 16), strict=True)),
    a=torch.randn(4, 32),
    b=torch.randn(1, 4, 2),
    **gates,
    initial_state_source=pool,
    initial_state_indices=torch.tensor([3]),
    cu_seqlens=torch.tensor([0, 4]),
    softplus_beta=1.0,
    softplus_threshold=20.0,
    is_kda=True,
    disable_state_update=True,
    intermediate_states_buffer=torch.zeros(2, 4, 2, 16, 16),
    intermediate_state_indices=torch.tensor([1]),
    cache_steps=4,
    retrieve_parent_token=torch.tensor([[0, 0, 0, 1]]),
)
compare(
    # The kernel writes its output over `v`.
    lambda v, **kwargs: kda_kernels.chunk_kda(v=v.clone(), **kwargs),
    kda.extend,
    **dict(zip("qkvg", torch.randn(4, 1, 21, 2, 16), strict=True)),
    beta=torch.randn(1, 21, 2),
    beta_is_raw=True,
    **gates,
    initial_state=pool,
    initial_state_indices=torch.tensor([3, 1], dtype=torch.int32),
    cu_seqlens=torch.tensor([0, 5, 21], dtype=torch.int32),
    output_intermediate_states=True,
    track_state=torch.zeros(2, 2, 16, 16),
    track_chunk_idx=torch.tensor([-1, 0], dtype=torch.int32),
)
