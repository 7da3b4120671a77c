import pytest
import torch
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from sglang_gdn_cache.cpu import delta_rule

KEY_HEADS, HEADS, K, V = 2, 4, 8, 12


class Tokens:
    def __init__(self, count, dtype=torch.float32):
        torch.manual_seed(count)
        self.q, self.k = torch.randn(2, 1, count, KEY_HEADS, K).to(dtype)
        self.v = torch.randn(1, count, HEADS, V).to(dtype)
        self.gates = {
            "A_log": torch.linspace(-6, 1, HEADS),
            "a": torch.randn(count, HEADS),
            "b": torch.randn(count, HEADS),
            "dt_bias": torch.ones(HEADS),
        }
        self.pool = torch.randn(4, HEADS, V, K)
        self.before = self.pool.clone()

    def expected(self, tokens, slot):
        """Outputs and last state from transformers, whose states are (K, V)."""
        tokens = list(tokens)
        A_log, a, b, dt_bias = self.gates.values()
        out, state = torch_recurrent_gated_delta_rule(
            self.q[:, tokens].float().repeat_interleave(2, 2),
            self.k[:, tokens].float().repeat_interleave(2, 2),
            self.v[:, tokens].float(),
            g=(-A_log.exp() * (a + dt_bias).exp().log1p())[None, tokens],
            beta=b.sigmoid()[None, tokens],
            initial_state=self.before[slot].mT[None].clone(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return out[0], state[0].mT

    def extend(self, slots, bounds, **options):
        return delta_rule.extend(
            self.q,
            self.k,
            self.v,
            *delta_rule.gating(**self.gates),
            initial_state=self.pool,
            initial_state_indices=torch.tensor(slots),
            cu_seqlens=torch.tensor(bounds),
            **options,
        )


@pytest.mark.parametrize("length", [1, 63, 64, 65, 150])
def test_extend_continues_from_whatever_each_slot_holds(length):
    tokens = Tokens(5 + length)
    out, _, _ = tokens.extend([3, 1], [0, 5, 5 + length])
    for slot, span in ((3, range(5)), (1, range(5, 5 + length))):
        assert_close((out[0, span], tokens.pool[slot]), tokens.expected(span, slot))
    assert torch.equal(tokens.pool[[0, 2]], tokens.before[[0, 2]])


def test_chunk_states_fall_every_64_tokens_from_the_start_of_each_row():
    tokens = Tokens(135)
    _, _, states = tokens.extend([3, 1], [0, 5, 135])
    later = [tokens.expected(range(5, 5 + depth), 1)[1] for depth in (64, 128)]
    assert_close(states[0], torch.stack([tokens.before[3], tokens.before[1], *later]))


def test_chunk_states_are_rounded_to_bf16_and_the_fp32_snapshot_is_not():
    tokens = Tokens(100, torch.bfloat16)
    snapshot = torch.zeros(1, HEADS, V, K)
    _, _, states = tokens.extend(
        [1], [0, 100], track_state=snapshot, track_chunk_idx=torch.tensor([1])
    )
    assert_close(snapshot[0], tokens.expected(range(64), 1)[1])
    assert torch.equal(states[0, 1], snapshot[0].bfloat16())


def test_decode_advances_each_slot_and_skips_a_padded_row():
    tokens = Tokens(3)
    out = torch.full((3, 1, HEADS, V), torch.nan)
    delta_rule.packed_decode(
        torch.cat([x[0].flatten(1) for x in (tokens.q, tokens.k, tokens.v)], -1),
        **tokens.gates,
        scale=K**-0.5,
        initial_state=tokens.pool,
        out=out,
        ssm_state_indices=torch.tensor([2, -1, 1]),
    )
    for row, slot in ((0, 2), (2, 1)):
        assert_close((out[row], tokens.pool[slot]), tokens.expected([row], slot))
    assert not out[1].any()
    assert torch.equal(tokens.pool[[0, 3]], tokens.before[[0, 3]])


def test_verify_follows_each_drafts_own_path_and_leaves_the_slot_alone():
    tokens = Tokens(4)
    scratch = torch.zeros(3, 4, HEADS, V, K)
    out = delta_rule.verify(
        q=tokens.q,
        k=tokens.k,
        v=tokens.v,
        **tokens.gates,
        initial_state_source=tokens.pool,
        initial_state_indices=torch.tensor([1]),
        intermediate_states_buffer=scratch,
        intermediate_state_indices=torch.tensor([2]),
        cache_steps=4,
        retrieve_parent_token=torch.tensor([[0, 0, 0, 1]]),
    )
    for node, path in enumerate(([0], [0, 1], [0, 2], [0, 1, 3])):
        outputs, state = tokens.expected(path, 1)
        assert_close((out[0, node], scratch[2, node]), (outputs[-1], state))
    assert torch.equal(tokens.pool, tokens.before)
