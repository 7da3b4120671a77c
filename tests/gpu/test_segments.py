"""Snapshots in segments, over each of SGLang's prefill kernels."""

import pytest
import torch

from tests.kernels.scans import CASES, check_segments

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def kernel(name):
    module = pytest.importorskip(f"sglang.srt.layers.attention.linear.kernels.gdn_{name.lower()}")
    if name == "FlashInfer" and not module.is_flashinfer_gdn_prefill_available():
        pytest.skip("FlashInfer has no GDN prefill for this card")
    return getattr(module, f"{name}GDNKernel")().extend


@pytest.mark.parametrize("name", ["Triton", "FlashInfer"])
@pytest.mark.parametrize(("lengths", "ends"), CASES)
def test_snapshots_are_those_of_whole_scans(name, lengths, ends):
    options = {"width": 128, "dtype": torch.bfloat16, "device": "cuda"}
    check_segments(kernel(name), lengths, ends, **options)
    short = [(ends[0][0], ends[0][1] - 1), *ends[1:]]
    with pytest.raises(AssertionError):
        check_segments(kernel(name), lengths, ends, taken=short, **options)
