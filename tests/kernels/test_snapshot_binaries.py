"""The snapshot kernels, compiled for sm_80, sm_90 and sm_100 by the calls that would launch them.

With 6 and 32 value heads, no variant may spill or be compiled after the warm-up. In the
interpreter, both kernels must reach slots past 2^31 elements. `begin_kernel` takes at most 60
registers and `finish_kernel` 128, which no test enforces.
"""

from contextlib import nullcontext

import pytest
import torch

from sglang_gdn_cache.kernels import snapshots, torch_snapshots, triton_snapshots
from sglang_gdn_cache.kernels.snapshot_table import Grid, Table
from tests.kernels.variants import (
    ARCHITECTURES,
    compile_only,
    interpret_launches,
    load_variant,
    resources,
)

WIDTH = 128


def pools(heads):
    windows = torch.zeros(2, 3, 2 * heads * WIDTH, 3, dtype=torch.bfloat16)
    return windows, torch.zeros(2, 3, heads, WIDTH, WIDTH)


@pytest.fixture
def compiling(tmp_path, monkeypatch):
    def compiling(architecture, fault=None):
        module = load_variant(tmp_path, interpret=False, fault=fault, of=triton_snapshots)
        monkeypatch.setattr(snapshots, "_kernels", lambda _: module)
        return compile_only(monkeypatch, architecture, module.begin_kernel, module.finish_kernel)

    return compiling


def forwards(windows, states):
    """Every shape of input that a server's layer can be handed."""
    channels, heads = windows.shape[2], states.shape[2]
    for saves, offset, chunk_dtype in (1, 0, torch.bfloat16), (2, 1, torch.float32), (16, 3, None):
        ends = [(0, depth + 1) for depth in range(saves)]
        table = Table.of(Grid().entries([32], ends), torch.arange(saves + offset)[offset:])
        x = torch.zeros(32, channels + offset, dtype=torch.bfloat16)[:, offset:]
        live = torch.zeros(4, dtype=torch.int64 if offset else torch.int32)[offset:]
        snapshots.begin(table, live, x, windows[1], states[1])
        k, v = (part.view(1, 32, -1, WIDTH) for part in x.tensor_split(2, 1))
        gate = torch.zeros(1, 32, heads)
        chunk_states = chunk_dtype and torch.zeros(1, 1, *states.shape[2:], dtype=chunk_dtype)
        snapshots.finish(table, k[:, :, : heads // 2], v, gate, gate, chunk_states, states[1])


@pytest.mark.parametrize("heads", [6, 32])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_variant_spills_and_none_is_compiled_after_the_warm_up(
    architecture, heads, compiling, tmp_path
):
    binaries = compiling(architecture)
    snapshots.warm_up(*pools(heads), torch.bfloat16)
    warmed = {binary.hash: binary for binary in binaries}
    for binary in warmed.values():
        used = resources(binary, tmp_path)
        assert used["STACK"] == used["LOCAL"] == 0
    forwards(*pools(heads))
    assert {binary.hash for binary in binaries} == warmed.keys()


def test_the_check_fails_when_triton_may_specialise(compiling):
    binaries = compiling(90, fault=('"inputs", "token_stride"', '"inputs"'))
    snapshots.warm_up(*pools(6), torch.bfloat16)
    warmed = {binary.hash for binary in binaries}
    forwards(*pools(6))
    assert {binary.hash for binary in binaries} > warmed


# The token ids of an n-gram, and the inputs of a dilated conv.
WINDOWS = [((1, 2), torch.int64), ((300, 9), torch.bfloat16)]


def take_windows(shape, dtype):
    """Return the windows at depths around their own length, and what they should be."""
    torch.manual_seed(0)
    lengths, ends = [12, 20], [(0, 1), (0, 11), (1, 8), (1, 9), (1, 19)]
    windows = torch.randint(1 << 40, (8, *shape)).to(dtype)
    inputs = torch.randint(1 << 40, (33, shape[0])).to(dtype)[1:]
    live, rows, expected = torch.tensor([2, 1]), inputs.split(lengths), windows.clone()
    for slot, (row, tokens) in enumerate(ends, 3):
        expected[slot] = torch.cat((windows[live[row]], rows[row][:tokens].T), 1)[:, -shape[1] :]
    table = Table.of(Grid().entries(lengths, ends), torch.arange(3, 8))
    snapshots.take_windows(table, live, inputs, windows)
    return windows, expected


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("kernels", ["torch", "triton", "triton, a token late"])
def test_a_window_without_a_scan_holds_its_rows_last_inputs(kernels, window, monkeypatch, tmp_path):
    fault = ("end - TAPS + tap", "end - TAPS + tap + 1") if "late" in kernels else None
    if kernels != "torch":
        interpret_launches(monkeypatch)
        module = load_variant(tmp_path, interpret=False, fault=fault, of=triton_snapshots)
        monkeypatch.setattr(snapshots, "_kernels", lambda _: module)
    assert torch.equal(*take_windows(*window)) == (fault is None)


@pytest.mark.parametrize(("shape", "dtype"), WINDOWS)
def test_such_a_window_runs_the_binary_of_its_warm_up(shape, dtype, compiling, tmp_path):
    binaries = compiling(90)
    snapshots.warm_up_windows(torch.zeros(8, *shape, dtype=dtype), dtype)
    take_windows(shape, dtype)
    warmed, launched = binaries
    assert launched.hash == warmed.hash
    assert resources(warmed, tmp_path)["STACK"] == 0


def far_snapshot(kernels, file):
    """A snapshot whose slots lie past 2^31 elements in both pools, which are in a sparse file.

    The file has room before them, so that an offset that wraps gives a wrong result and no crash.
    """
    far, stride = 3, 1 << 30
    memory = torch.from_file(str(file), shared=True, size=(far + 3) * stride, dtype=torch.float16)
    file.unlink()
    windows = memory.as_strided((far + 1, 8, 3), (stride, 3, 1), 2 * stride)
    states = memory.as_strided((far + 1, 1, 4, 4), (stride, 16, 4, 1), 2 * stride + 64)
    torch.manual_seed(0)
    for pool in windows, states:
        pool[2], pool[far] = torch.randn(pool.shape[1:]), torch.nan
    table = Table.of(Grid().entries([4], [(0, 2)]), torch.tensor([far]))
    x, gate = torch.randn(4, 8), torch.rand(1, 4, 1)
    kernels.begin(table, torch.tensor([2], dtype=torch.int32), x, windows, states)
    kernels.finish(table, *x.view(1, 4, 2, 4).split(1, 2), -gate, gate, states, states)
    return windows[far].clone(), states[far].clone()


@pytest.mark.parametrize(
    "fault",
    [
        None,
        ("tl.load(live + row).to(tl.int64)", "tl.load(live + row)"),
        ("tl.load(slots + i) * STATE", "tl.load(slots + i).to(tl.int32) * STATE"),
    ],
    ids=["sound", "a source of 32 bits", "a slot of 32 bits"],
)
def test_offsets_have_64_bits(fault, monkeypatch, tmp_path):
    interpret_launches(monkeypatch)
    module = load_variant(tmp_path, interpret=False, fault=fault, of=triton_snapshots)
    found, wanted = (far_snapshot(each, tmp_path / "pools") for each in (module, torch_snapshots))
    with pytest.raises(AssertionError) if fault else nullcontext():
        torch.testing.assert_close(found, wanted)
