"""Stand-ins for the causal convolution kernels. A window is (channels, width - 1)."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_gdn_cache.cpu.draft_tree import parents_from_links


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
    """Convolve a prefill's tokens `x`, shaped (channels, tokens), and update the windows.

    Unlike the delta rule's extend, this honours `has_initial_state`.
    """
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
    **drafts: Any,
) -> Tensor:
    """Convolve `x`: (rows, channels) in decode, or (rows, channels, drafts) in speculation."""
    if x.dim() == 3:
        return _verify(x, conv_state, weight, bias, activation, conv_state_indices, **drafts)
    slots = conv_state_indices.long()
    line = torch.cat((conv_state[slots], x[..., None]), -1).float()
    y = _activate((line * weight).sum(-1), bias, activation)
    if min(slots.tolist(), default=0) < 0:
        slots, line = slots[slots >= 0], line[slots >= 0]
    conv_state[slots] = line[..., 1:].to(conv_state.dtype)
    return y.to(x.dtype)


def _verify(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *,
    intermediate_conv_window: Tensor,
    intermediate_state_indices: Tensor,
    retrieve_next_token: Tensor | None,
    retrieve_next_sibling: Tensor | None,
    retrieve_parent_token: Tensor | None,
) -> Tensor:
    """Write each draft's window to a scratch row, and for a tree, each draft's parent."""
    rows, steps = torch.arange(len(x)), x.shape[-1]
    if retrieve_parent_token is not None:
        assert retrieve_next_token is not None and retrieve_next_sibling is not None
        retrieve_parent_token.copy_(parents_from_links(retrieve_next_token, retrieve_next_sibling))
    slots = slots.long()
    first = window = conv_state[slots].float()
    lines = first.new_empty(len(x), steps, *weight.shape)
    for step in range(steps):
        if step and retrieve_parent_token is not None:
            window = lines[rows, retrieve_parent_token[rows, step], :, 1:]
        lines[:, step] = torch.cat((window, x[..., step, None]), -1)
        window = lines[:, step, :, 1:]
    real = slots >= 0
    scratch = intermediate_state_indices[real].long()
    intermediate_conv_window[scratch, :steps] = lines[real][..., 1:].to(conv_state.dtype)
    # The kernel shifts every draft into the slot, accepted or not; the commit repairs it.
    conv_state[slots[real]] = torch.cat((first, x), -1)[real][..., steps:].to(conv_state.dtype)
    return _activate((lines * weight).sum(-1), bias, activation).to(x.dtype).transpose(1, 2)
