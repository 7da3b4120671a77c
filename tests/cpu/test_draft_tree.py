import torch
from torch.testing import assert_close

from sglang_gdn_cache.cpu import draft_tree


def build():
    """Build a tree after two tokens: the root has children 1 and 2, and 3 is a child of 2."""
    mask, positions = torch.ones(4 * 6, dtype=torch.bool), torch.empty(4, dtype=torch.long)
    links = torch.empty(3, 1, 4, dtype=torch.long)
    parents, selected = torch.tensor([[-1, 0, 1]]), torch.tensor([[0, 1, 4]])
    draft_tree.build(parents, selected, torch.tensor([2]), mask, positions, *links, 2, 2, 4, 0)
    return mask.view(4, 6), positions, links


def test_a_draft_sees_the_prefix_and_its_ancestors_only():
    mask, positions, _ = build()
    assert mask.int().tolist() == [
        [1, 1, 1, 0, 0, 0],
        [1, 1, 1, 1, 0, 0],
        [1, 1, 1, 0, 1, 0],
        [1, 1, 1, 0, 1, 1],
    ]
    assert positions.tolist() == [2, 3, 3, 4]


def test_acceptance_follows_the_sibling_that_the_model_chose():
    predicts, accepted, count = draft_tree.accept_greedy(
        torch.zeros(4, dtype=torch.long),
        torch.full((1, 3), -1),
        torch.zeros(1, dtype=torch.long),
        torch.tensor([[10, 11, 12, 13]]),
        *build()[2],
        torch.tensor([[12, 50, 13, 60]]),
    )
    assert accepted.tolist() == [[0, 2, 3]]
    assert predicts[accepted].tolist() == [[12, 13, 60]]
    assert count.tolist() == [2]


def test_top_k_and_top_p_keep_the_likeliest_tokens():
    probs, kept = torch.tensor([[0.1, 0.6, 0.3]]), torch.tensor([[0, 2 / 3, 1 / 3]])
    assert_close(draft_tree.keep_top_k(probs, torch.tensor([2])), kept)
    assert_close(draft_tree.keep_top_p(probs, torch.tensor([0.7])), kept)
    assert_close(draft_tree.keep_top_k(probs, torch.tensor([1 << 30])), probs)
