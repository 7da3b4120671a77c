"""Stand-ins for the small fused kernels in the Qwen models' layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sigmoid_mul(x: Tensor, gate: Tensor, inplace: bool = False) -> Tensor:
    gated = x * gate.reshape(x.shape).float().sigmoid()
    return x.copy_(gated) if inplace else gated.to(x.dtype)


def add_shared_expert(hidden: Tensor, gate_weight: Tensor, shared: Tensor, out: Tensor) -> None:
    out.add_((hidden.float() @ gate_weight.float().flatten()).sigmoid()[:, None] * shared)


def gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    """The forward of a `FusedRMSNormGated`."""
    activate = torch.sigmoid if norm.activation == "sigmoid" else F.silu
    y = F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)
    return (y * activate(gate.float())).to(x.dtype)


def split_interleaved(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, k_dim: int, v_dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Unpack Qwen3-Next's projections, grouped by key head, into packed qkv, z, b and a."""
    group = value_heads // key_heads * v_dim
    *qkv, z = qkvz.unflatten(1, (key_heads, -1)).split((k_dim, k_dim, group, group), -1)
    b, a = ba.unflatten(1, (key_heads, -1)).chunk(2, -1)
    packed = torch.cat([x.flatten(1) for x in qkv], -1)
    return packed, z.reshape(-1, value_heads, v_dim), b.flatten(1), a.flatten(1)
