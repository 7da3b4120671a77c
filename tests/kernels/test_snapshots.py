"""Snapshots inside SGLang's own back end: on the CPU platform, and in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.kernels import gdn_triton

from benchmarks import launches
from sglang_gdn_cache.core.slots import StateError
from sglang_gdn_cache.cpu import conv, delta_rule
from sglang_gdn_cache.kernels import shadow_rows, snapshots
from sglang_gdn_cache.kernels.snapshot_table import LIVE, Grid
from testbed.linear_layers import Setup, linear_layers
from tests.kernels import scans
from tests.kernels.scans import check_snapshots, eager, one_token_short

# The stand-in computes in fp32, so only the rounding of a bf16 chunk state can be compared.
SETUP = Setup(layers=2, key_heads=2, value_heads=6)


@pytest.fixture
def cpu_platform(monkeypatch):
    for name in "causal_conv1d_fn", "causal_conv1d_fn_triton":
        monkeypatch.setattr(gdn_backend, name, conv.extend)
    monkeypatch.setattr(gdn_backend, "fused_gdn_gating", delta_rule.gating)
    monkeypatch.setattr(gdn_triton, "chunk_gated_delta_rule", delta_rule.extend)


@pytest.mark.parametrize("unified", [False, True], ids=["separate", "unified"])
@pytest.mark.parametrize(("lengths", "ends"), scans.CASES)
def test_on_the_cpu_platform_snapshots_are_right_and_change_no_bit(
    cpu_platform, lengths, ends, unified
):
    setup = replace(SETUP, unified=unified)
    check_snapshots(setup, lengths, ends)
    with pytest.raises(AssertionError, match="a state errs"):
        check_snapshots(setup, lengths, ends, taken=one_token_short(ends))


@pytest.mark.parametrize("part", ["quick", pytest.param("others", marks=pytest.mark.slow)])
def test_the_kernels_hold_beside_sglangs_own_in_the_triton_interpreter(part):
    # Triton reads the variable as kernels are defined, so this takes a process of its own.
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.interpreted", part],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    print(run.stdout)
    assert run.returncode == 0, run.stderr


def test_each_back_end_numbers_its_chunk_states_in_its_own_way():
    lengths, ends = [130, 1, 200], [(0, 63), (0, 129), (2, 64), (2, 199)]
    before, after = (Grid(64, at_ends).entries(lengths, ends) for at_ends in (False, True))
    assert [entry.base for entry in before] == [LIVE, 2, 5, 7]
    assert [entry.base for entry in after] == [LIVE, 1, 2, 4]
    assert [entry[3:] for entry in after] == [(0, 63), (128, 129), (195, 195), (323, 330)]


@pytest.mark.parametrize("ends", [[(0, 0)], [(0, 9)]])
def test_a_depth_that_is_not_inside_its_row_is_refused(ends):
    with pytest.raises(ValueError, match="cannot take"):
        Grid().entries([9], ends)


def test_shadow_rows_out_of_order_are_refused():
    """Out of order, a filler row would have a positive length and overwrite real chunk states."""
    entries = shadow_rows.entries([70, 70], [(1, 64), (0, 64)])
    with pytest.raises(ValueError, match="in order"):
        shadow_rows.tables([70, 70], entries, torch.tensor([1, 2]), torch.tensor([3, 4]), 2)


def test_a_layer_whose_scan_goes_unseen_stops_the_server(cpu_platform):
    with linear_layers(SETUP) as layers:
        dispatcher = layers.backend.kernel_dispatcher
        dispatcher.extend = dispatcher.extend_kernel.extend
        with pytest.raises(StateError, match="0 of 2 layers"):
            eager(layers, *scans.ONE_SAVE, layers.inputs(70))


def test_a_graph_that_was_captured_without_the_kernels_stops_the_server():
    with linear_layers(SETUP) as layers:
        tables = layers.backend.init_prefill_graph_metadata(batch := layers.batch([70]))
        with pytest.raises(StateError, match="0 of 2 layers"), layers.saving(*scans.ONE_SAVE):
            layers.backend.refresh_prefill_graph_metadata(tables, batch)


def test_shadow_rows_refuse_a_scan_over_copies_of_the_live_slots(cpu_platform):
    with linear_layers(replace(SETUP, unified=True, deterministic=True)) as layers:
        layers.backend._prefill_kernels_follow_slot_pitch = lambda _: False
        with pytest.raises(StateError, match="copies of the live slots"):
            eager(layers, *scans.ON_THE_GRID, layers.inputs(201))


def test_saves_add_two_launches_to_a_layer_and_no_python_to_a_graphs():
    report = launches.measure(row_counts=(3,))
    assert report["added_per_layer"] == {"triton": 2, "flashinfer": 2}
    assert report["graph"]["python_calls_per_layer"] == 0


def test_the_count_sees_one_more_operation(monkeypatch):
    finish = snapshots.finish
    monkeypatch.setattr(snapshots, "finish", lambda *args: (finish(*args), args[1].clone()))
    assert {case["added_per_layer"] for case in launches.measure_kernel("triton", 1)} == {3}
