"""The commands that measure the kernel, at a small geometry. No test here looks at a time."""

import importlib.util
import math
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check, restore
from sglang_gdn_cache.kernels import triton_copy
from tests.kernels.variants import load_variant


@pytest.fixture
def small_pool_and_no_sglang(monkeypatch):
    geometry = {"LAYERS": 2, "CONV": (8, 3), "SSM": (2, 16, 16), "ROW_COUNTS": (1, 2), "SLOTS": 6}
    geometry["SLOT_BYTES"] = 2 * (2 * math.prod(geometry["CONV"]) + 4 * math.prod(geometry["SSM"]))
    for name, value in geometry.items():
        monkeypatch.setattr(restore, name, value)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "sglang" else find_spec(name)
    )


def test_the_geometry_is_qwen3_nexts():
    assert restore.SLOT_BYTES == 77_266_944


def test_the_headline_is_the_worst_row_count_and_a_missing_stock_is_said(
    small_pool_and_no_sglang, capsys
):
    report = restore.measure("cpu", rounds=1)
    assert [result["rows"] for result in report["results"]] == [1, 2]
    assert report["time_over_flat_copy"] == max(r["time_over_flat_copy"] for r in report["results"])
    assert report["speedup_over_stock"] is None
    assert "stock is left out" in capsys.readouterr().err


def test_the_flat_copy_moves_as_many_bytes_as_a_restore(small_pool_and_no_sglang):
    tensors, _ = restore.build_pool("cpu")
    low, high = tensors[-1].view(-1).chunk(2)
    low.fill_(1)
    restore.flat_copy(tensors)(torch.tensor([1, 2]), torch.tensor([3, 4]))
    assert high.sum() * high.itemsize == 2 * restore.SLOT_BYTES


def test_a_contestant_that_copies_nothing_is_not_timed(small_pool_and_no_sglang):
    with pytest.raises(SystemExit, match="did not copy"):
        restore.require_correct(lambda *rows: None, restore.build_pool("cpu")[0])


def test_the_sweep_reports_every_launch_shape(
    small_pool_and_no_sglang, monkeypatch, tmp_path, capsys
):
    pool = restore.build_pool("cpu")
    monkeypatch.setattr(restore, "build_pool", lambda device: pool)
    kernel = load_variant(tmp_path, interpret=True).restore_kernel
    monkeypatch.setattr(triton_copy, "restore_kernel", kernel)
    for name, value in {"TILE_SIZES": (1024, 4096), "WARP_COUNTS": (4,), "ROUNDS": 1}.items():
        monkeypatch.setattr(gpu_check, name, value)
    gpu_check.sweep()
    table = capsys.readouterr().out.splitlines()[1:-1]
    assert [line.split()[:2] for line in table] == [["1024", "4"], ["4096", "4"]]


def test_without_a_gpu_the_gpu_check_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    assert gpu_check.main() != 0
    assert "No CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize("failing", [None, "kernel_tests", "benchmark", "servers"])
def test_the_gpu_check_fails_when_any_step_does(failing, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    for step in "kernel_tests", "sweep", "benchmark", "servers":
        monkeypatch.setattr(gpu_check, step, lambda step=step: step != failing)
    assert gpu_check.main() == (failing is not None)


def test_the_gpu_tests_and_the_benchmark_load_on_a_host_without_sglang():
    script = """
import runpy, sys, pytest
sys.modules.update(dict.fromkeys(["sglang", "transformers", "tabulate", "requests", "psutil"]))
for path in sys.argv[1:]:
    try:
        runpy.run_path(path)
    except pytest.skip.Exception:
        assert path.endswith("test_snapshots.py"), path  # It runs SGLang's own scans.
"""
    paths = [restore.__file__, *gpu_check.ROOT.glob("tests/gpu/*.py")]
    assert len(paths) > 1
    subprocess.run([sys.executable, "-c", script, *paths], cwd=gpu_check.ROOT, check=True)
