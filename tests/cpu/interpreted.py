"""Run by test_against_triton.py: each stand-in beside SGLang's kernel, on the same inputs."""

import copy

import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import fused_recurrent
from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
    fused_sigmoid_gating_delta_rule_update,
)
from sglang.kernels.ops.mamba.mamba_state_scatter_triton import track_mamba_states_all_layers
from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

from sglang_gdn_cache.cpu import delta_rule, draft_tree, state_copies


def compare(kernel, stand_in, *args, **kwargs):
    """Check that a kernel and its stand-in return the same and leave the same in each argument."""
    outcomes = []
    for function in (kernel, stand_in):
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        result = function(*own_args, **own_kwargs)
        tensors = [x for x in (*own_args, *own_kwargs.values()) if torch.is_tensor(x)]
        outcomes.append((result, tensors))
    (kernel_result, kernel_tensors), (result, tensors) = outcomes
    torch.testing.assert_close(tensors, kernel_tensors)
    if result is not None:
        torch.testing.assert_close(result, kernel_result)


# The interpreter patches `tl.exp`, but not an alias taken at import.
fused_recurrent.exp = lambda x: tl.exp(x)
torch.manual_seed(0)
gates = {
    "A_log": torch.randn(2),
    "a": torch.randn(4, 2),
    "b": torch.randn(4, 2),
    "dt_bias": torch.randn(2),
}
pool = torch.randn(5, 2, 16, 16)
compare(fused_gdn_gating, delta_rule.gating, **gates)
compare(
    fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode,
    delta_rule.packed_decode,
    mixed_qkv=torch.randn(4, 64),
    **gates,
    scale=0.25,
    initial_state=pool,
    out=torch.ones(4, 1, 2, 16),
    ssm_state_indices=torch.tensor([3, -1, 1, 0]),
    use_qk_l2norm_in_kernel=True,
)
compare(
    fused_sigmoid_gating_delta_rule_update,
    delta_rule.verify,
    **gates,
    q=torch.randn(1, 4, 1, 16),
    k=torch.randn(1, 4, 1, 16),
    v=torch.randn(1, 4, 2, 16),
    initial_state_source=pool,
    initial_state_indices=torch.tensor([3]),
    cu_seqlens=torch.tensor([0, 4]),
    use_qk_l2norm_in_kernel=True,
    softplus_beta=1.0,
    softplus_threshold=20.0,
    disable_state_update=True,
    intermediate_states_buffer=torch.zeros(2, 4, 2, 16, 16),
    intermediate_state_indices=torch.tensor([1]),
    cache_steps=4,
    retrieve_parent_token=torch.tensor([[0, 0, 0, 1]]),
)
compare(
    sgl_build_tree_kernel_triton,
    draft_tree.build,
    torch.tensor([[-1, 0, 1]] * 2),
    torch.tensor([[0, 1, 4], [0, 2, 3]]),
    torch.tensor([2, 3]),
    torch.ones(4 * 13, dtype=torch.bool),
    torch.zeros(8, dtype=torch.long),
    *(torch.full((2, 4), -1) for _ in range(3)),
    *(2, 2, 4, 0),
)
compare(
    track_mamba_states_all_layers,
    state_copies.track_all_layers,
    torch.randn(2, 5, 8, 3),
    torch.randn(2, 5, 2, 4, 4),
    torch.tensor([1, 2, 3]),
    torch.tensor([True, False, True]),
    torch.tensor([4, 3, -1]),
    3,
    check_freed_slots=True,
)
