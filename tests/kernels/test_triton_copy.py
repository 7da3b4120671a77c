"""The restore kernel, run in Triton's interpreter."""

import os

import pytest
import torch
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import interpreter_builder

from sglang_gdn_cache.kernels.layout import Layout
from sglang_gdn_cache.kernels.triton_copy import TILE_BYTES, cut_into_tiles
from tests.kernels import pools
from tests.kernels.pools import LAYOUTS, ids
from tests.kernels.variants import load_variant


def interpreted(directory, fault=None, **launch):
    module = load_variant(directory, interpret=True, fault=fault)
    return lambda *pool: module.TritonCopy(Layout.of(*pool), **launch)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernel_matches_the_reference_and_changes_no_other_byte(layout, tmp_path):
    assert pools.wrong_bytes(interpreted(tmp_path), LAYOUTS[layout]) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cleared_slot_holds_what_the_pools_reset_writes(layout, tmp_path):
    assert pools.wrong_cold_bytes(interpreted(tmp_path), LAYOUTS[layout]) == 0


@pytest.mark.parametrize(
    "fault", [("warm | (blank != 0)", "warm"), ("blank[i]", "blank[0]"), (" + address - start", "")]
)
def test_the_check_of_cleared_slots_fails_with(fault, tmp_path):
    assert pools.wrong_cold_bytes(interpreted(tmp_path, fault), LAYOUTS["unified, odd parts"]) > 0


def test_the_tile_size_does_not_change_the_result(tmp_path):
    assert pools.wrong_bytes(interpreted(tmp_path, tile_bytes=4096), LAYOUTS["aligned"]) == 0


def test_the_kernel_reaches_past_four_gibibytes(tmp_path):
    assert pools.restores_past_four_gibibytes(interpreted(tmp_path))


@pytest.mark.parametrize("slot", ["source", "destination"])
def test_the_check_fails_when_an_offset_has_32_bits(slot, tmp_path):
    fault = (f"{slot} * slot_stride", f"({slot} * slot_stride & 0xFFFFFFFF)")
    assert not pools.restores_past_four_gibibytes(interpreted(tmp_path, fault))


FAULTS = {
    "a cold row is not cleared": ("aligned", "(read_size >> 4)", "(size >> 4)"),
    "a cold row's odd bytes are not cleared": ("one element", "byte < read_size", "byte < size"),
    "a wide tile overruns": ("aligned", "(size >> 4) * 4", "(size >> 4) * 4 + 4"),
    "a narrow tile overruns": ("one element", "byte < size", "byte <= size"),
    "a run's tail is dropped": ("unified, odd parts", ", (body_end, end):", ":"),
    "the last program is not launched": ("aligned", "len(self._tiles),", "len(self._tiles) - 1,"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_fails_when(fault, tmp_path):
    layout, *change = FAULTS[fault]
    assert pools.wrong_bytes(interpreted(tmp_path, change), LAYOUTS[layout]) > 0


@pytest.mark.parametrize("layout", ["odd sizes", "unified, odd entries"])
def test_no_wide_access_is_misaligned(layout, tmp_path):
    """A GPU faults on a misaligned access, which the interpreter would let pass."""
    probe = "        word = tl.arange("
    check = "        assert (read_at % 16 == 0) & (write_at % 16 == 0)\n"
    assert pools.wrong_bytes(interpreted(tmp_path, (probe, check + probe)), LAYOUTS[layout]) == 0


@pytest.mark.parametrize(("source", "destination"), [(4, 1), (-2, 1), (1, 4), (1, -1)])
def test_a_slot_outside_the_pool_trips_the_kernels_assert(
    source, destination, tmp_path, monkeypatch
):
    options = interpreter_builder.options
    monkeypatch.setattr(interpreter_builder, "options", type(options)(debug=True))
    restore = interpreted(tmp_path)([torch.ones(1, 8, 4)[:, 2:6]])
    with pytest.raises(InterpreterError, match="outside the pool"):
        restore(ids([source]), ids([destination]))


def test_only_the_ends_of_a_misaligned_run_are_copied_narrow():
    layout = Layout.of(LAYOUTS["unified, odd parts"](pools.poison(pools.POOL_BYTES)))
    tiles = list(cut_into_tiles(layout, TILE_BYTES))
    narrow = [size for address, stride, size, _ in tiles if (address | stride | size) % 16]
    assert sum(size for _, _, size, _ in tiles) == layout.slot_bytes
    assert narrow and max(narrow) < 16


def test_the_interpreter_does_not_leak_into_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    interpreted(tmp_path)([torch.ones(1, 3, 4)])(ids([1]), ids([2]))
    assert "TRITON_INTERPRET" not in os.environ
