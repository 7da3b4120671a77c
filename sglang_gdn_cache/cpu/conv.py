"""Stand-ins for the causal convolution kernels. A window is (channels, width - 1)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def _activate(y: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if bias is not None:
        y = y + bias
    return F.silu(y) if activation in ("silu", "swish") else y


def extend(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str | None = "silu",
    seq_lens_cpu: list[int] | None = None,
) -> Tensor:
    """`x` is (channels, tokens). Unlike the delta rule, this honours `has_initial_state`."""
    tokens = x.T
    taps = weight.float().T.contiguous()
    out = torch.zeros(tokens.shape, dtype=x.dtype)
    spans = pairwise(query_start_loc.tolist())
    for slot, warm, (start, end) in zip(
        cache_indices.tolist(), has_initial_state.tolist(), spans, strict=False
    ):
        if slot < 0:
            continue
        window = conv_states[slot].T
        line = torch.cat((window if warm else torch.zeros_like(window), tokens[start:end])).float()
        y = line[: end - start] * taps[0]
        for shift in range(1, len(taps)):
            y.addcmul_(line[shift : shift + end - start], taps[shift])
        out[start:end] = _activate(y, bias, activation)
        window.copy_(line[-len(window) :])
    return out.T


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    conv_state_indices: Tensor,
) -> Tensor:
    """One token of each row; `x` is (rows, channels)."""
    slots = conv_state_indices.long()
    line = torch.cat((conv_state[slots], x[..., None]), -1).float()
    y = _activate((line * weight).sum(-1), bias, activation)
    if min(slots.tolist(), default=0) < 0:
        slots, line = slots[slots >= 0], line[slots >= 0]
    conv_state[slots] = line[..., 1:].to(conv_state.dtype)
    return y.to(x.dtype)
