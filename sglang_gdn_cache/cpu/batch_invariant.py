"""Stand-ins for --enable-deterministic-inference: a token's bits do not depend on its batch.

Each stand-in works in tiles of one shape, as SGLang's kernels do. The scan's tiles are counted from
the start of its forward. So a forward that starts between two tile boundaries gives other bits, as
it does on a GPU.
"""

import functools
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_gdn_cache.cpu import attention, delta_rule
from sglang_gdn_cache.cpu.install import _replace

_ROWS = 16
_TILE = delta_rule.CHUNK
_attend, _gating, _scan = attention.attend, delta_rule.gating, delta_rule._scan


@functools.cache
def install() -> torch.library.Library:
    """Install the batch-invariant stand-ins, once.

    The override of `mm` lasts as long as the returned library, which `functools.cache` keeps alive.
    """
    _replace("batch_invariant_ops", enable_batch_invariant_mode=lambda: None)
    _replace("layers.attention.linear.gdn_backend", fused_gdn_gating=gating)
    vars(attention).update(attend=attend)
    vars(delta_rule).update(gating=gating, _scan=scan)
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings(action="ignore"):  # Torch warns of an overridden kernel.
        library.impl("mm", mm, "CPU")  # type: ignore[no-untyped-call]
    return library


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.dim() - 1) + (before, after))


def mm(a: Tensor, b: Tensor) -> Tensor:
    tiles = _padded(a, 0, -len(a) % _ROWS).contiguous().split(_ROWS)
    return torch.cat([torch.addmm(a.new_zeros(1), tile, b) for tile in tiles])[: len(a)]


def gating(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the gates on whole tiles, since torch uses other code for a partial vector."""
    extra = -len(a) % _TILE
    g, beta = _gating(A_log, _padded(a, 0, extra), _padded(b, 0, extra), dt_bias)
    return g[:, : len(a)], beta[:, : len(a)]


def scan(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    outputs, states, tokens = [], [], len(inputs[0])
    for chunk in zip(*(_padded(x, 0, -tokens % _TILE).split(_TILE) for x in inputs), strict=True):
        out, before, state = _scan(state, *chunk)
        outputs.append(out)
        states.append(before)
    return torch.cat(outputs)[:tokens], torch.cat(states), state


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Attend in tiles at fixed positions of the sequence, wherever the forward starts."""
    if mask is not None:
        return _attend(q, k, v, scale, mask)
    tokens, start = len(q), len(k) - len(q)
    early, late = start % _TILE, -len(k) % _TILE
    q, k, v = _padded(q, early, late), _padded(k, 0, late), _padded(v, 0, late)
    tiles = []
    for index, tile in enumerate(q.split(_TILE), start // _TILE + 1):
        end = index * _TILE
        causal = torch.ones(_TILE, end, dtype=torch.bool).tril(end - _TILE)
        tiles.append(_attend(tile, k[:end], v[:end], scale, causal))
    return torch.cat(tiles)[early : early + tokens]
