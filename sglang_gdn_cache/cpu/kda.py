"""Stand-ins for KDA's Triton kernels: the delta rule, with a decay for each channel of a key."""

from typing import Any

from torch import Tensor

from sglang_gdn_cache.cpu import conv, delta_rule


def _refuse_bound(lower_bound: float | None) -> None:
    if lower_bound is not None:
        raise NotImplementedError("The CPU platform has no KDA gate with a lower bound.")


def convolve(*args: Any, output_split_size: int = 0, **kwargs: Any) -> Tensor:
    if output_split_size:
        raise NotImplementedError("The CPU platform's convolution does not split its output.")
    return conv.extend(*args, **kwargs)


def extend(
    *,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    beta_is_raw: bool,
    lower_bound: float | None = None,
    output_intermediate_states: bool = False,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run KDA's prefill like `delta_rule.extend`, but from a gate `g` that is not yet activated."""
    _refuse_bound(lower_bound)
    g, activated = delta_rule.gating(A_log, g[0], beta[0].float(), dt_bias)
    out, _, states = delta_rule.extend(g=g, beta=activated if beta_is_raw else beta, **kwargs)
    return (out, states) if output_intermediate_states else out


def packed_decode(*, b: Tensor, lower_bound: float | None = None, **kwargs: Any) -> None:
    _refuse_bound(lower_bound)
    delta_rule.packed_decode(b=b.float(), **kwargs)


def verify(*, b: Tensor, lower_bound: float | None = None, **kwargs: Any) -> Tensor:
    _refuse_bound(lower_bound)
    return delta_rule.verify(b=b.flatten(0, -2), **kwargs)
