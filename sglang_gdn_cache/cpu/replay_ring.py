"""Stand-ins for the kernels of --enable-linear-replayssm-spec.

A verify leaves the slot alone, and appends each draft's key, update and log decay to its
request's ring. The slot catches up only when a commit *folds* the ring into it.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sglang_gdn_cache.cpu.delta_rule import _unit_heads, gating
from sglang_gdn_cache.cpu.state_copies import commit_drafts


def install() -> None:
    """Replace the two kernels in their own module, since SGLang imports them at each call."""
    from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as kernels

    kernels.gdn_replayssm_spec_decode = verify
    kernels.commit_gdn_replayssm_after_verify = commit


def _replayed(state: Tensor, d: Tensor, k: Tensor, g: Tensor, base: int, count: int) -> Tensor:
    """The state after `count` records. `d` and `k` are (..., head, record, width)."""
    places = (base + torch.arange(count)) % g.shape[-1]
    d, k, g = d[..., places, :].float(), k[..., places, :].float(), g[..., places]
    k = k.repeat_interleave(d.shape[-3] // k.shape[-3], -3)
    total = g.sum(-1, keepdim=True)
    decayed = d * (total - g.cumsum(-1)).exp()[..., None]
    return state.float() * total.exp()[..., None] + decayed.mT @ k


def _whole(high: Tensor, low: Tensor | None, *row: Any) -> Tensor:
    """Read ring records in fp32. A 16-bit ring `high` keeps its rounding error in `low`."""
    return high[row].float() + (0 if low is None else low[row].float())


def _record(high: Tensor, low: Tensor | None, row: int, place: int, value: Tensor) -> None:
    high[row, :, place] = value
    if low is not None:
        low[row, :, place] = value - high[row, :, place].float()


def verify(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    checkpoint_state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    rawv_cache: Tensor | None,
    rawk_cache: Tensor | None,
    out: Tensor,
    query_start_loc: Tensor,
    ssm_state_indices: Tensor,
    replay_indices: Tensor,
    write_pos: Tensor,
    cache_base: Tensor,
    scale: float,
    **_: object,
) -> Tensor:
    heads = v.shape[1]
    (g,), (beta,) = gating(A_log, a, b.float(), dt_bias)
    queries, keys = _unit_heads(q, heads) * scale, _unit_heads(k, heads)
    rows = ssm_state_indices.tolist(), replay_indices.tolist(), pairwise(query_start_loc.tolist())
    for slot, row, (start, end) in zip(*rows, strict=False):
        if slot < 0:
            out[start:end] = 0
            continue
        base, count = int(cache_base[row]), int(write_pos[row])
        ring = _whole(d_cache, rawv_cache, row), _whole(k_cache, rawk_cache, row), g_cache[row]
        state = _replayed(checkpoint_state[slot], *ring, base, count)
        for step, token in enumerate(range(start, end)):
            key, place = keys[token], (base + count + step) % g_cache.shape[-1]
            state = state * g[token].exp()[:, None, None]
            update = (v[token] - (state @ key[..., None])[..., 0]) * beta[token][:, None]
            state.addcmul_(update[..., None], key[:, None])
            out[token] = (state @ queries[token][..., None])[..., 0]
            _record(d_cache, rawv_cache, row, place, update)
            _record(k_cache, rawk_cache, row, place, key[:: heads // k.shape[1]])
            g_cache[row, :, place] = g[token]
    return out


def commit(
    *,
    spec_state: Any,
    write_pos: Tensor,
    cache_base: Tensor,
    state_batch_indices: Tensor,
    replay_indices: Tensor,
    accept_lens: Tensor,
    last_correct_step_indices: Tensor,
    fold_every_commit: bool,
    max_spec_len: int | None = None,
    mamba_track_indices: Tensor | None = None,
    mamba_steps_to_track: Tensor | None = None,
    src_indices_raw: Tensor | None = None,
    **_: object,
) -> None:
    """Accept drafts into the ring, write each snapshot, and fold the rings that are nearly full."""
    states, length, layers = spec_state.temporal, spec_state.replayssm_g.shape[-1], slice(None)
    rows = state_batch_indices.tolist(), replay_indices.tolist(), accept_lens.tolist()
    for i, (slot, row, accepted) in enumerate(zip(*rows, strict=True)):
        if slot < 0:
            continue
        ring = (
            _whole(spec_state.replayssm_d, spec_state.replayssm_rawv, layers, row),
            _whole(spec_state.replayssm_k, spec_state.replayssm_rawk, layers, row),
            spec_state.replayssm_g[:, row],
        )
        base, before = int(cache_base[row]), int(write_pos[row])
        if mamba_track_indices is not None and mamba_steps_to_track is not None:
            snapshot, step = int(mamba_track_indices[i]), int(mamba_steps_to_track[i])
            if min(snapshot, step) >= 0:
                states[:, snapshot] = _replayed(states[:, slot], *ring, base, before + step + 1)
        write_pos[row] = count = before + accepted
        if fold_every_commit or count + 2 * (max_spec_len or 0) > length:
            states[:, slot] = _replayed(states[:, slot], *ring, base, count)
            cache_base[row], write_pos[row] = (base + count) % length, 0
    commit_drafts(
        spec_state,
        state_batch_indices,
        last_correct_step_indices,
        mamba_track_indices,
        mamba_steps_to_track,
        src_indices_raw,
        skip_ssm=True,
    )
