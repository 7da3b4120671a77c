"""Snapshots in segments against whole scans of each prefix, with the CPU's kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sglang_gdn_cache.cpu import delta_rule
from sglang_gdn_cache.kernels.segments import Segments
from tests.kernels.scans import CASES, check_segments


@pytest.mark.parametrize(("lengths", "ends"), CASES)
def test_snapshots_outputs_and_last_states_are_those_of_whole_scans(lengths, ends):
    def scan(q, k, v, g, beta, *, ssm_states, cache_indices, query_start_loc, **_):
        where = {"initial_state_indices": cache_indices, "cu_seqlens": query_start_loc}
        return delta_rule.extend(q, k, v, g, beta, initial_state=ssm_states, **where)

    check_segments(scan, lengths, ends)
    with pytest.raises(AssertionError):
        check_segments(scan, lengths, ends, taken=[(ends[0][0], ends[0][1] - 1), *ends[1:]])


@pytest.mark.parametrize(("lengths", "ends"), CASES)
def test_a_window_holds_the_inputs_before_its_depth_even_those_of_an_earlier_forward(lengths, ends):
    pool, inputs = torch.randn(16, 5, 3), torch.randn(sum(lengths), 5)
    live, slots = torch.arange(len(lengths)), torch.arange(len(ends)) + 8
    lines = [torch.cat((pool[row], x.T), 1) for row, x in enumerate(inputs.split(lengths))]
    Segments(lengths, ends, slots).save_windows(pool, live, inputs)
    assert torch.equal(pool[slots], torch.stack([lines[row][:, n : n + 3] for row, n in ends]))


@pytest.mark.parametrize("ends", [[(0, 0)], [(0, 9)], [(0, 3), (0, 3)]])
def test_a_depth_that_is_not_inside_its_row_is_refused(ends):
    with pytest.raises(ValueError, match="cannot take"):
        Segments([9], ends, torch.arange(len(ends)))


@pytest.mark.slow
def test_segments_hold_over_sglangs_own_scan_in_the_triton_interpreter():
    # Triton reads the variable as kernels are defined, so this takes a process of its own.
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.interpreted"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
