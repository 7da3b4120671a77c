import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sglang_gdn_cache.cpu import conv

CHANNELS = 6
WEIGHT = torch.randn(CHANNELS, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def pool():
    torch.manual_seed(1)
    return torch.randn(4, CHANNELS, 3)


def expected(window, x):
    line = torch.cat((window, x), -1)
    return F.silu(F.conv1d(line, WEIGHT[:, None], groups=CHANNELS)), line[:, -3:]


def test_extend_reads_a_window_only_when_told_that_it_is_warm(pool):
    x = torch.randn(CHANNELS, 9)
    warm, cold = expected(pool[2], x[:, :2]), expected(torch.zeros(CHANNELS, 3), x[:, 2:])
    out = conv.extend(
        x,
        WEIGHT,
        None,
        conv_states=pool,
        query_start_loc=torch.tensor([0, 2, 9]),
        cache_indices=torch.tensor([2, 1]),
        has_initial_state=torch.tensor([True, False]),
    )
    assert_close((out[:, :2], pool[2]), warm)
    assert_close((out[:, 2:], pool[1]), cold)


def test_decode_shifts_the_window_and_skips_a_padded_row(pool):
    x, last = torch.randn(2, CHANNELS), pool[-1].clone()
    wanted = expected(pool[1], x[0, :, None])
    out = conv.update(x, pool, WEIGHT, None, "silu", conv_state_indices=torch.tensor([1, -1]))
    assert_close((out[0, :, None], pool[1]), wanted)
    assert torch.equal(pool[-1], last)


def test_verify_gives_each_draft_the_window_of_its_own_path(pool):
    x, window = torch.randn(1, CHANNELS, 4), pool[1].clone()
    scratch, parents = torch.zeros(3, 4, CHANNELS, 3), torch.empty(1, 4, dtype=torch.long)
    out = conv.update(
        x,
        pool,
        WEIGHT,
        None,
        "silu",
        conv_state_indices=torch.tensor([1]),
        intermediate_conv_window=scratch,
        intermediate_state_indices=torch.tensor([2]),
        retrieve_next_token=torch.tensor([[1, 3, -1, -1]]),
        retrieve_next_sibling=torch.tensor([[-1, 2, -1, -1]]),
        retrieve_parent_token=parents,
    )
    assert parents.tolist() == [[0, 0, 0, 1]]
    for node, path in enumerate(([0], [0, 1], [0, 2], [0, 1, 3])):
        outputs, after = expected(window, x[0][:, path])
        assert_close((out[0, :, node], scratch[2, node]), (outputs[:, -1], after))
