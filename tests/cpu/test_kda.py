import torch
from torch.testing import assert_close
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

from sglang_gdn_cache.cpu import kda

HEADS, K = 4, 8


def test_extend_gives_each_rows_outputs_chunk_states_and_snapshot():
    torch.manual_seed(0)
    q, k, v, a = torch.randn(4, 1, 140, HEADS, K)
    b, dt_bias = torch.randn(1, 140, HEADS), torch.randn(HEADS * K)
    # The last head decays by hundreds of nats in a chunk, as in a trained model.
    A_log = torch.linspace(-6, 2, HEADS).view(1, 1, HEADS, 1)
    g = -A_log.exp() * (a + dt_bias.view(HEADS, K)).exp().log1p()
    pool, snapshots = torch.randn(4, HEADS, K, K), torch.zeros(2, HEADS, K, K)
    before = pool.clone()

    def expected(start, end, slot):
        inputs = (x[:, start:end] for x in (q, k, v, g, b.sigmoid()))
        out, state = recurrent_kimi_delta_attention(*inputs, before[slot].mT[None], True, True)
        return out[0], state[0].mT

    out, chunks = kda.extend(
        q=q,
        k=k,
        v=v,
        g=a,
        beta=b,
        A_log=A_log,
        dt_bias=dt_bias,
        beta_is_raw=True,
        initial_state=pool,
        initial_state_indices=torch.tensor([3, 1]),
        cu_seqlens=torch.tensor([0, 5, 140]),
        output_intermediate_states=True,
        track_state=snapshots,
        track_chunk_idx=torch.tensor([-1, 2]),
    )
    close = {"atol": 1e-4, "rtol": 1e-4}
    for start, end, slot in ((0, 5, 3), (5, 140, 1)):
        assert_close((out[0, start:end], pool[slot]), expected(start, end, slot), **close)
    later = [expected(5, 5 + depth, 1)[1] for depth in (64, 128)]
    assert_close(list(chunks[0]), [before[3], before[1], *later], **close)
    assert_close(list(snapshots), [torch.zeros(HEADS, K, K), later[1]], **close)
