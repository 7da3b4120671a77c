"""Stand-ins for the gated delta rule's Triton kernels.

A state is (value heads, V, K). As on a GPU, a slot is read whether or not it is warm, and
a negative slot means a padded row.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def gating(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The log decay and the write strength, each (1, tokens, value heads).

    KDA's decay has a further dimension, for the channels of a key.
    """
    if dt_bias.numel() > (heads := A_log.numel()):
        A_log, a, dt_bias = A_log.view(-1, 1), a.reshape(len(b), heads, -1), dt_bias.view(heads, -1)
    g = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    return g[None], b.float().sigmoid().to(b.dtype).float()[None]


def _unit_heads(x: Tensor, value_heads: int) -> Tensor:
    x = x.float()
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(value_heads // x.shape[-2], dim=-2)


def _step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance each row by one token, and return its output and its next state."""
    state = state * g.exp().view(*beta.shape, 1, -1)
    written = (v - (state @ k[..., None])[..., 0]) * beta[..., None]
    state.addcmul_(written[..., None], k[..., None, :])
    return (state @ q[..., None])[..., 0], state


def packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = True,
) -> None:
    _, heads, v_dim, k_dim = initial_state.shape
    rows = len(mixed_qkv)
    qk = _unit_heads(mixed_qkv[:, : -heads * v_dim].reshape(rows, 2, -1, k_dim), heads)
    v = mixed_qkv[:, -heads * v_dim :].reshape(rows, heads, v_dim).float()
    g, beta = gating(A_log, a, b, dt_bias)
    slots = ssm_state_indices.long()
    o, state = _step(initial_state[slots].float(), qk[:, 0] * scale, qk[:, 1], v, g[0], beta[0])
    if min(slots.tolist(), default=0) < 0:
        real = slots >= 0
        o[~real] = 0
        slots, state = slots[real], state[real]
    initial_state[slots] = state.to(initial_state.dtype)
    out[:, 0] = o


def _decayed_products(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each query and each key with the keys up to it, decayed to its position."""
    if g.shape[-1] == 1:
        decay = (g - g.mT).tril_().exp_().tril_()
        return q @ k.mT * decay, k @ k.mT * decay
    keys = (g.unsqueeze(-2) - g.unsqueeze(-3)).clamp_(max=0).exp_().mul_(k.unsqueeze(-3))
    with_queries, with_keys = (keys @ torch.stack((q, k), -1)).unbind(-1)
    return with_queries.tril(), with_keys.tril()


def _scan(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Scan one sequence, and return its outputs, the state before each chunk and the last."""
    tokens = len(q)
    size = min(CHUNK, tokens)

    def chunked(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, 0, -tokens % size))
        return padded.unflatten(0, (-1, size)).transpose(1, 2).contiguous()

    q, k, v, g, beta = map(chunked, (q, k, v, g.view(*beta.shape, -1), beta[..., None]))
    g = g.cumsum(-2)
    qk, kk = _decayed_products(q, k, g)
    from_start = g.exp()
    solved = torch.linalg.solve_triangular(
        kk * beta,
        torch.cat((v, k * from_start), -1) * beta,
        upper=False,
        unitriangular=True,
    )
    u, w = solved.split((v.shape[-1], k.shape[-1]), -1)
    k_at_end = k * (g[:, :, -1:] - g).exp()

    states, writes = [], []
    for u_i, w_i, k_i, kept in zip(u, w, k_at_end, from_start[:, :, -1:], strict=True):
        states.append(state)
        writes.append(torch.baddbmm(u_i, w_i, state.mT, alpha=-1))
        state = torch.baddbmm(state * kept, writes[-1].mT, k_i)
    before = torch.stack(states)
    out = (q * from_start) @ before.mT + qk @ torch.stack(writes)
    return out.transpose(1, 2).flatten(0, 1)[:tokens], before, state


def extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    inplace_update: bool = True,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Return the outputs and the state before every chunk, rounded to the inputs' dtype.

    `track_state` receives one of those states per row without the rounding. A row without a
    positive length is skipped, and one that `chunk_indices` leaves out has no outputs.
    """
    if head_first or not use_qk_l2norm_in_kernel:
        raise NotImplementedError("The CPU platform takes token-major, unnormalised q and k.")
    heads = v.shape[2]
    inputs = (
        _unit_heads(q[0], heads) * q.shape[-1] ** -0.5,
        _unit_heads(k[0], heads),
        v[0].float(),
        g[0],
        beta[0],
    )
    out = torch.zeros_like(v)
    chunk_states = []
    spans = pairwise(cu_seqlens.tolist())
    for row, (slot, (start, end)) in enumerate(
        zip(initial_state_indices.tolist(), spans, strict=False)
    ):
        if start >= end:
            continue
        state = initial_state[slot].float() if slot >= 0 else torch.zeros(initial_state.shape[1:])
        outputs, before, state = _scan(state, *(x[start:end] for x in inputs))
        if chunk_indices is None or row in chunk_indices[:, 0]:
            out[0, start:end] = outputs
            chunk_states.append(before.to(k.dtype))
        if track_state is not None and track_chunk_idx is not None:
            chunk = int(track_chunk_idx[row])
            if 0 <= chunk < len(before):
                track_state[row] = before[chunk]
        if inplace_update and slot >= 0:
            initial_state[slot] = state
    return out, None, torch.cat(chunk_states)[None]


def verify(
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    intermediate_states_buffer: Tensor,
    intermediate_state_indices: Tensor,
    cache_steps: int,
    retrieve_parent_token: Tensor | None,
    **_: object,
) -> Tensor:
    """Run each row's drafts. Their states go to scratch rows, and the slot stays as it was."""
    heads = v.shape[2]
    g, beta = gating(A_log, a, b.float(), dt_bias)
    inputs = [
        x[0].unflatten(0, (-1, cache_steps))
        for x in (
            _unit_heads(q, heads) * q.shape[-1] ** -0.5,
            _unit_heads(k, heads),
            v.float(),
            g,
            beta,
        )
    ]
    rows = torch.arange(len(inputs[0]))
    slots = initial_state_indices[rows].long()
    state = initial_state_source[slots].float()
    states = state.new_empty(len(rows), cache_steps, *state.shape[1:])
    out = torch.empty_like(inputs[2])
    for step in range(cache_steps):
        if step and retrieve_parent_token is not None:
            state = states[rows, retrieve_parent_token[rows, step]]
        out[:, step], state = _step(state, *(x[:, step] for x in inputs))
        states[:, step] = state
    real = slots >= 0
    scratch = intermediate_state_indices[rows][real].long()
    intermediate_states_buffer[scratch, :cache_steps] = states[real].to(
        intermediate_states_buffer.dtype
    )
    return out.flatten(0, 1)[None].to(v.dtype)
