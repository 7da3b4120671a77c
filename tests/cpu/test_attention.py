import pytest
import torch

from sglang_gdn_cache.cpu.attention import attend


@pytest.mark.parametrize("prefix", [0, 7, 299])
def test_attention_after_a_cached_prefix_equals_the_tail_of_a_full_pass(prefix):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(300, 4, 8), torch.randn(2, 300, 2, 8)
    scores = torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(2, 1)) * 0.3
    weights = (scores + torch.full((300, 300), -torch.inf).triu(1)).softmax(-1)
    expected = torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(2, 1))
    torch.testing.assert_close(attend(q[prefix:], k, v, 0.3), expected[prefix:])
