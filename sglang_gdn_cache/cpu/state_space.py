"""Stand-ins for Mamba2's Triton kernels. A state is (heads, head dim, state size)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def _per_head(x: Tensor, heads: int) -> Tensor:
    return x.float().repeat_interleave(heads // x.shape[-2], dim=-2)


def _chunk(state: Tensor, x: Tensor, g: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens, and the state after them. All are (heads, tokens, ...)."""
    g = g.cumsum(1)
    decay = (g - g.mT).tril_().exp_().tril_()
    out = (C @ B.mT * decay) @ x + (C * g.exp()) @ state.mT
    return out, state * g[:, -1:].exp() + x.mT @ (B * decay[:, -1, :, None])


def extend(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    track_seq_idx: Tensor | None,
    track_end_locs: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the state before each chunk, each row's last state, and those at `track_end_locs`.

    Chunks are counted over the whole batch, so a chunk's state is that of whichever row has the
    token before it. `track_end_locs` count the batch's tokens too. The pool is left alone.
    """
    tokens, heads = dt.shape[1:]
    steps = F.softplus(dt[0].float() + dt_bias.float())[..., None]
    inputs = [x[0] * steps, steps * A[:, None], _per_head(B[0], heads), _per_head(C[0], heads)]
    bounds, grid = cu_seqlens.tolist(), range(0, tokens, chunk_size)
    tracked = [] if track_end_locs is None else track_end_locs.tolist()
    if initial_states is None:
        initial_states = torch.zeros(len(bounds) - 1, heads, x.shape[-1], B.shape[-1])
    firsts = dict(zip(bounds, initial_states.float(), strict=False))

    after = {0: firsts[0]}
    for start, end in pairwise(sorted({*bounds, *grid, *tracked})):
        state = (firsts if start in firsts else after)[start]
        y, after[end] = _chunk(state, *(each[start:end].transpose(0, 1) for each in inputs))
        out[0, start:end] = y.transpose(0, 1) + x[0, start:end] * D[:, None]

    def states(ends: list[int]) -> Tensor:
        return torch.stack([after[end] for end in ends]).to(state_dtype)

    return states(list(grid))[None], states(bounds[1:]), states(tracked)[None] if tracked else None


def update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    **_: object,
) -> None:
    """Advance each row by one token, or in speculation by its drafts, into scratch rows.

    A negative slot means a padded row, which starts from zeros and saves nothing.
    """
    if x.dim() == 3:
        x, dt, B, C, out = (each[:, None] for each in (x, dt, B, C, out))
    rows, heads = torch.arange(len(x)), x.shape[2]
    slots = state_batch_indices.long()
    real = slots >= 0
    steps = F.softplus(dt.float() + dt_bias.float())[..., None]
    writes = x[..., None] * steps * _per_head(B, heads)[..., None, :]
    states = torch.empty_like(writes)
    last = state[slots].float().masked_fill_(~real[:, None, None, None], 0)
    for step in range(x.shape[1]):
        if step and retrieve_parent_token is not None:
            last = states[rows, retrieve_parent_token[rows, step]]
        last = states[:, step] = last * (steps[:, step] * A).exp() + writes[:, step]
    out.copy_((states @ _per_head(C, heads)[..., None])[..., 0] + x * D)
    if intermediate_states_buffer is not None and intermediate_state_indices is not None:
        scratch = intermediate_state_indices[rows][real].long()
        intermediate_states_buffer[scratch, : x.shape[1]] = states[real].to(
            intermediate_states_buffer.dtype
        )
    if not disable_state_update:
        state[slots[real]] = last[real].to(state.dtype)
