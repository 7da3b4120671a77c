"""Stand-ins for the small fused kernels in the Qwen models' layers."""

from torch import Tensor


def sigmoid_mul(x: Tensor, gate: Tensor, inplace: bool = False) -> Tensor:
    gated = x * gate.reshape(x.shape).float().sigmoid()
    return x.copy_(gated) if inplace else gated.to(x.dtype)
