"""A server as a GPU runs it: half precision, heads of 128, CUDA graphs, and each prefill kernel.

Rounding alone is then far past the fp32 tolerance, so a hit is held to the error that the same
server makes on the same prompts when they are cold.
"""

import os
from pathlib import Path

import pytest
import torch

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client, cached, error
from sglang_gdn_cache.harness.reference import Reference
from sglang_gdn_cache.harness.server import Server, has_gpu
from testbed.probes import plugin_env
from tests.live import faults

pytestmark = pytest.mark.live

MOST_OVER_COLD = 2
HINTS = [37, 130, 201]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("wide"), "qwen3_5_wide")


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "fault"
    path.write_text("")
    return path


@pytest.fixture(scope="module", params=["triton", "flashinfer"] if has_gpu() else ["triton"])
def half(request, wide, switch):
    if request.param == "flashinfer" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("FlashInfer has no GDN prefill for this card")
    env = plugin_env(switch.parent, f"{faults.__name__}:register")
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    env[faults.SWITCH] = str(switch)
    flags = "--dtype", "bfloat16", "--linear-attn-prefill-backend", request.param
    with Server(wide, "--enable-gdn-cache", *flags, env=env) as server:
        log = server.log.read_text()
        assert f"saves at exact depths; {request.param} kernels" in log
        assert ("CUDA graph end" in log) == has_gpu()
        yield server


def hit_over_cold(server, reference):
    """The mean error of hits on three snapshots and a reply, over that of the same misses."""
    client = Client(server)
    prompt = client.tokens(260)
    server.flush()
    reply = client.ask(prompt, 8, sampling={"custom_params": {"gdn_checkpoints": HINTS}})
    shared = [*(prompt[:depth] for depth in HINTS), prompt + reply["output_ids"][:-1]]
    prompts = [each + client.tokens(3) for each in shared]
    hits = [client.ask(each, 6) for each in prompts]
    assert list(map(cached, hits)) == list(map(len, shared))
    misses = [client.ask(each, 6, cache_salt=str(i)) for i, each in enumerate(prompts)]
    assert not any(map(cached, misses))
    hit, cold = (
        sum(error(reference, *answer) for answer in zip(prompts, replies, strict=True))
        for replies in (hits, misses)
    )
    return hit / cold


@pytest.mark.parametrize(
    "fault", ["", "restore skipped", "one layer left out", "snapshot one token short"]
)
def test_only_a_wrong_state_makes_a_hit_worse_than_a_miss(half, wide, switch, fault):
    switch.write_text(fault)
    ratio = hit_over_cold(half, Reference(wide))
    print(f"{fault or 'no fault'}: {ratio:.2f} times the cold error")
    assert (ratio > MOST_OVER_COLD) == bool(fault)
