"""A stand-in for the fused experts. SGLang's own in torch has no squared ReLU and no scaling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS = {"silu": F.silu, "relu2": lambda x: F.relu(x).square()}


def run(layer: Any, x: Tensor, routes: Any, config: Any) -> Tensor:
    if config.activation not in _ACTIVATIONS:
        raise NotImplementedError(f"The CPU platform has no experts with {config.activation}.")
    activate = _ACTIVATIONS[config.activation]
    out = torch.zeros(x.shape)
    for expert, (up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        tokens, choices = torch.where(routes.topk_ids == expert)
        inner = F.linear(x[tokens], up)
        if config.is_gated:
            gate, inner = inner.chunk(2, -1)
            inner = activate(gate) * inner
        else:
            inner = activate(inner)
        out[tokens] += F.linear(inner, down) * routes.topk_weights[tokens, choices, None]
    return (out * (config.routed_scaling_factor or 1)).to(x.dtype)
