import torch

from sglang_gdn_cache.kernels import CLEAR
from testbed.restore import restore_reference
from tests.kernels.pools import poison


def test_the_reference_copies_and_clears_every_layer():
    pool = torch.tensor([[10, 11, 12, 13], [20, 21, 22, 23]])
    restore_reference([pool], [1, CLEAR], [3, 2])
    assert pool.tolist() == [[10, 11, 0, 11], [20, 21, 0, 21]]


def test_poison_is_nan_in_every_float_type():
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        assert poison(4096).view(dtype).isnan().all()
