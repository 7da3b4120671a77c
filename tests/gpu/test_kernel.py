"""The compiled kernel on a real GPU. Needs torch, Triton and pytest, and not SGLang."""

import warnings

import pytest
import torch
import triton

from sglang_gdn_cache.kernels import CLEAR, Restorer
from testbed.restore import restore_reference
from tests.kernels import pools
from tests.kernels.pools import LAYOUTS, ids

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture
def restore():
    conv = torch.ones(3, 64, 9, dtype=torch.bfloat16, device="cuda")
    return Restorer([conv, torch.ones(3, 64, 5000, device="cuda")])


@pytest.fixture
def rows():
    return ids([1, CLEAR, 1], "cuda"), ids([2, 3, 4], "cuda")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernel_matches_the_reference_and_changes_no_other_byte(layout):
    assert pools.wrong_bytes(Restorer, LAYOUTS[layout], "cuda") == 0
    assert pools.wrong_cold_bytes(Restorer, LAYOUTS[layout], "cuda") == 0


def test_the_kernel_reaches_past_four_gibibytes():
    assert pools.restores_past_four_gibibytes(Restorer, "cuda")


def test_more_rows_than_a_grids_second_axis_could_hold():
    count = 70_000
    pool = torch.randn(2, 1 + 2 * count, 8, device="cuda")
    slots = torch.arange(1, 1 + 2 * count, device="cuda")
    Restorer([pool])(slots[:count], slots[count:])
    assert torch.equal(pool[:, 1 : 1 + count], pool[:, 1 + count :])


def test_a_qwen3_next_pool_is_restored():
    conv = torch.randn(36, 8, 8192, 3, dtype=torch.bfloat16, device="cuda")
    tensors = [conv, torch.randn(36, 8, 32, 128, 128, device="cuda")]
    restore = Restorer(tensors)
    expected = [tensor.clone() for tensor in tensors]
    restore(ids(pools.SOURCES, "cuda"), ids(pools.DESTINATIONS, "cuda"))
    restore_reference(expected, pools.SOURCES, pools.DESTINATIONS)
    assert all(map(torch.equal, tensors, expected))


def test_a_restore_never_waits_for_the_device(restore, rows):
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        restore(*rows)
        with pytest.raises(RuntimeError, match="synchroniz"):
            rows[0].tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_restore_returns_while_its_stream_is_busy(restore, rows):
    """CUDA's sync debug mode sees only torch's waits. This test also sees Triton's."""
    busy = torch.cuda.Event()
    torch.cuda._sleep(2_000_000_000)
    busy.record()
    restore(*rows)
    assert not busy.query()
    torch.cuda.synchronize()


def test_a_restore_allocates_nothing(restore, rows):
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    restore(*rows)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_each_restore_is_one_launch_and_none_compiles(restore, monkeypatch):
    compiled, launched = [], []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: compiled.append(1))
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", launched.append)
    slots = torch.arange(64, device="cuda")
    shapes = [(start, count) for start in (0, 1) for count in (1, 2, 16, 17)]
    for start, count in shapes:
        restore(slots[start:][:count], slots[32 + start :][:count])
    assert (len(compiled), len(launched)) == (0, len(shapes))
