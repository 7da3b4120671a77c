import subprocess
import sys

import pytest
import torch

from sglang_gdn_cache.kernels import CLEAR, Restorer
from tests.kernels import pools
from tests.kernels.pools import LAYOUTS, ids


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cpu_copy_matches_the_reference_and_changes_no_other_byte(layout):
    assert pools.wrong_bytes(Restorer, LAYOUTS[layout]) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cleared_slot_holds_what_the_pools_reset_writes(layout):
    assert pools.wrong_cold_bytes(Restorer, LAYOUTS[layout]) == 0
    assert pools.wrong_cold_bytes(lambda tensors, _: Restorer(tensors), LAYOUTS[layout]) > 0


def test_the_cpu_copy_reaches_past_four_gibibytes():
    assert pools.restores_past_four_gibibytes(Restorer)


def test_no_rows_change_nothing():
    assert pools.wrong_bytes(Restorer, LAYOUTS["aligned"], sources=[], destinations=[]) == 0


@pytest.mark.parametrize(
    "fault", [lambda tensors: tensors[1:], lambda tensors: [t[:-1] for t in tensors]]
)
def test_the_check_fails_when_a_tensor_or_a_layer_is_left_out(fault):
    assert pools.wrong_bytes(lambda tensors: Restorer(fault(tensors)), LAYOUTS["aligned"]) > 0


def test_construction_writes_the_padding_slot_alone():
    pool = torch.ones(2, 4, 5)
    Restorer([pool])
    assert pool[:, 1:].all()


def test_slot_bytes_counts_every_layer_of_every_tensor():
    tensors = [torch.ones(2, 4, 5), torch.ones(3, 4, 7, dtype=torch.bfloat16)]
    assert Restorer(tensors).slot_bytes == 2 * 5 * 4 + 3 * 7 * 2


def test_the_cpu_copy_allocates_no_temporary():
    restore = Restorer([torch.ones(2, 4, 1000)])
    rows = ids([1, CLEAR]), ids([2, 3])
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        restore(*rows)
    assert max(event.cpu_memory_usage for event in profile.events()) == 0


def test_a_pool_built_in_inference_mode_is_restored_in_and_out_of_it():
    with torch.inference_mode():
        pool = torch.arange(4.0).view(1, 4, 1)
        restore = Restorer([pool])
        restore(ids([1]), ids([2]))
    restore(ids([1]), ids([3]))
    assert pool.flatten().tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "no state"),
        ([torch.ones(0, 4, 2)], "no state"),
        ([torch.ones(4)], r"not shaped \(layer, slot"),
        ([torch.ones(2, 4, 6)[..., ::2]], "gaps inside"),
        ([torch.ones(2, 6, 4).transpose(1, 2)], "gaps inside"),
        ([torch.ones(2, 1, 6).expand(2, 4, 6)], "overlaps itself"),
        ([torch.ones(2, 4, 6), torch.ones(2, 5, 6)], r"number of slots.*\[4, 5\]"),
        ([torch.ones(2, 4, 6), torch.ones(2, 4, 6, device="meta")], "one device"),
        ([torch.ones(2, 4, 6, device="meta")], "not on meta"),
    ],
)
def test_a_pool_that_cannot_be_copied_is_refused_at_construction(tensors, message):
    with pytest.raises(ValueError, match=message):
        Restorer(tensors)


@pytest.mark.parametrize(
    ("sources", "destinations", "message"),
    [
        (ids([1]).int(), ids([2]), "sources must be int64"),
        (ids([1]), ids([2], "meta"), "destinations must be int64 on cpu"),
        (ids([[1]]), ids([2]), "contiguous vector"),
        (ids([1, 0, 1, 0])[::2], ids([2, 3]), "contiguous vector"),
        (ids([1]), ids([2, 3]), "1 sources for 2 destinations"),
    ],
)
def test_malformed_rows_are_refused(sources, destinations, message):
    with pytest.raises(ValueError, match=message):
        Restorer([torch.ones(2, 4, 6)])(sources, destinations)


@pytest.mark.parametrize(("source", "destination"), [(4, 1), (-2, 1), (1, 4), (1, -1)])
def test_a_slot_outside_the_pool_is_refused_before_any_write(source, destination):
    pool = torch.ones(2, 4, 6)
    with pytest.raises(IndexError, match="slots are 0 to 3"):
        Restorer([pool])(ids([CLEAR, source]), ids([2, destination]))
    assert pool[:, 1:].all()


def test_the_kernels_import_with_torch_and_triton_alone():
    script = """
import sys, torch, triton, triton.language
before = set(sys.modules)
import sglang_gdn_cache.kernels.triton_copy
print(*sorted({name.split(".")[0] for name in set(sys.modules) - before}))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    imported = set(run.stdout.split()) - sys.stdlib_module_names - {"torch", "triton"}
    assert imported == {"sglang_gdn_cache"}
