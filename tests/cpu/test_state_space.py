import pytest
import torch
from torch.testing import assert_close
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

from sglang_gdn_cache.cpu import state_space

GROUPS, HEADS, P, N, CHUNK = 2, 4, 6, 8, 16


class Tokens:
    def __init__(self, count):
        torch.manual_seed(count)
        self.x, self.dt = torch.randn(1, count, HEADS, P), torch.randn(1, count, HEADS)
        self.B, self.C = torch.randn(2, 1, count, GROUPS, N)
        self.A = -torch.linspace(-6, 1, HEADS).exp()
        self.D, self.dt_bias = torch.randn(2, HEADS)
        self.states = torch.randn(3, HEADS, P, N)
        self.before = self.states.clone()

    def expected(self, tokens, state):
        x, dt, B, C = (each[:, list(tokens)] for each in (self.x, self.dt, self.B, self.C))
        options = {"dt_softplus": True, "return_final_states": True}
        first = self.before[state][None]
        out, last = mamba2_chunk_scan(
            x, dt, self.A, B, C, 8, self.D, self.dt_bias, first, **options
        )
        return out[0], last[0]

    def update(self, shape, slots, **options):
        x, dt, B, C = (each[0].unflatten(0, shape) for each in (self.x, self.dt, self.B, self.C))
        state_space.update(
            self.states,
            *(x, dt[..., None].expand_as(x), self.A[:, None, None], B, C, self.D[:, None]),
            dt_bias=self.dt_bias[:, None],
            state_batch_indices=torch.tensor(slots),
            out=(out := torch.empty_like(x)),
            **options,
        )
        return out


@pytest.mark.parametrize("first", [5, 16])
def test_chunks_are_counted_over_the_whole_batch(first):
    tokens = Tokens(60)
    chunks, last, tracked = state_space.extend(
        *(tokens.x, tokens.dt, tokens.A, tokens.B, tokens.C),
        chunk_size=CHUNK,
        D=tokens.D,
        dt_bias=tokens.dt_bias,
        cu_seqlens=torch.tensor([0, first, 60]),
        initial_states=tokens.states[:2],
        track_seq_idx=torch.tensor([1]),
        track_end_locs=torch.tensor([37]),
        out=(out := torch.empty_like(tokens.x)),
        state_dtype=torch.float32,
    )

    def after(end):
        return tokens.expected(*((range(end), 0) if end <= first else (range(first, end), 1)))[1]

    close = {"atol": 1e-4, "rtol": 1e-4}
    for row, span in enumerate((range(first), range(first, 60))):
        assert_close((out[0, span], last[row]), tokens.expected(span, row), **close)
    assert_close(list(chunks[0]), [tokens.before[0], *map(after, (16, 32, 48))], **close)
    assert_close(tracked[0, 0], after(37), **close)


def test_decode_advances_each_slot_and_skips_a_padded_row():
    tokens = Tokens(3)
    out = tokens.update((3,), [1, -1, 0])
    for row, slot in ((0, 1), (2, 0)):
        assert_close((out[row][None], tokens.states[slot]), tokens.expected([row], slot))
    assert torch.equal(tokens.states[2], tokens.before[2])


def test_verify_follows_each_drafts_own_path_and_leaves_the_slot_alone():
    tokens, scratch = Tokens(4), torch.zeros(3, 4, HEADS, P, N)
    out = tokens.update(
        (1, 4),
        [1],
        disable_state_update=True,
        intermediate_states_buffer=scratch,
        intermediate_state_indices=torch.tensor([2]),
        retrieve_parent_token=torch.tensor([[0, 0, 0, 1]]),
    )
    for node, path in enumerate(([0], [0, 1], [0, 2], [0, 1, 3])):
        outputs, state = tokens.expected(path, 1)
        assert_close((out[0, node], scratch[2, node]), (outputs[-1], state))
    assert torch.equal(tokens.states, tokens.before)
