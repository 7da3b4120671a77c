"""What the start-up log says of prefills."""

import pytest
import torch
from sglang.srt.layers.attention.linear import selection
from sglang.srt.runtime_context import get_model

from sglang_gdn_cache.engine.scheduler import startup
from tests.races.rig import open_rig


@pytest.mark.parametrize(
    ("cuts", "said"),
    [(False, "saves at exact depths"), (True, "cut to save more, since the model's linear")],
)
def test_it_says_whether_and_why_prefills_are_cut(cuts, said, monkeypatch):
    lines = []
    monkeypatch.setattr(startup.logger, "info", lambda text, *args: lines.append(text % args))
    with open_rig(cuts=cuts):
        assert said in lines[-1]


@pytest.mark.parametrize(("card", "kernels"), [((8, 0), "triton"), ((9, 0), "flashinfer")])
def test_it_names_the_kernels_that_sglang_chose_for_the_card(card, kernels, monkeypatch):
    with open_rig():
        chosen = selection.select_linear_attn_backends(
            launch=selection.LinearAttnLaunch.from_published(),
            model=selection.LinearAttnModelFacts(
                family=selection.LinearAttnFamily.GDN,
                linear_key_head_dim=128,
                linear_value_head_dim=128,
                state_dtype=torch.float32,
            ),
            platform=selection.LinearAttnPlatformFacts(
                is_cuda=True,
                is_npu=False,
                device_capability=card,
                cuda_version="13.0",
                flashinfer_gdn_prefill_available=lambda: True,
            ),
        )
        with get_model().override(linear_attn_backends=chosen):
            assert f"; {kernels} kernels (triton in decode)" in startup._describe_prefill(None)
