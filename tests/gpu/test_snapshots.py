"""Snapshots on a GPU, over each of SGLang's prefill kernels, eager and in a CUDA graph."""

import functools
import warnings
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

pytest.importorskip("sglang")

from testbed.linear_layers import Setup, linear_layers
from tests.kernels import scans
from tests.kernels.scans import check_snapshots, eager, graphed, one_token_short

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


# A rank's heads of Qwen3.5-27B at TP 8, and those of Qwen3-Next.
@pytest.fixture(params=[(2, 6), (16, 32)], ids=["6 heads", "32 heads"])
def layers(request):
    key_heads, value_heads = request.param
    return Setup(layers=2, key_heads=key_heads, value_heads=value_heads, width=128, device="cuda")


@pytest.fixture(params=["triton", "flashinfer"])
def either(request, layers):
    if request.param == "flashinfer" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("FlashInfer has no GDN prefill for this card")
    return replace(layers, kernel=request.param)


def capture(function):
    function()  # Kernels compile outside a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph.replay


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("pools", [{}, {"unified": True}, {"state_dtype": torch.bfloat16}], ids=str)
@pytest.mark.parametrize(("lengths", "ends"), scans.CASES)
def test_snapshots_are_right_and_change_no_bit(either, pools, lengths, ends):
    check_snapshots(replace(either, **pools), lengths, ends)


def test_one_token_short_is_caught(either):
    lengths, ends = scans.MIXED
    with pytest.raises(AssertionError, match="a state errs"):
        check_snapshots(either, lengths, ends, taken=one_token_short(ends))


@pytest.mark.parametrize(("lengths", "ends"), scans.CASES)
def test_a_graph_takes_them_without_a_sync(layers, lengths, ends):
    check_snapshots(layers, lengths, ends, functools.partial(graphed(capture), watch=no_sync))


@pytest.mark.parametrize("forward", [eager, graphed(capture)], ids=["eager", "graph"])
def test_with_deterministic_inference_they_have_the_scans_own_bits(layers, forward):
    check_snapshots(replace(layers, deterministic=True), *scans.ON_THE_GRID, forward)


def test_they_add_no_sync_to_an_eager_forward(either, recwarn):
    """SGLang's Triton scan has one sync of its own, for its table of chunks."""

    @contextmanager
    def warning():
        recwarn.clear()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
        syncs.append(sum("called a synchronizing" in str(each.message) for each in recwarn))

    (lengths, ends), syncs = scans.MIXED, []
    with linear_layers(either) as layers:
        for wanted in ends, [], ends:  # The first forward compiles the kernels.
            eager(layers, lengths, wanted, layers.inputs(sum(lengths)), watch=warning)
    assert syncs[2] <= syncs[1]
