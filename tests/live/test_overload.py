"""Agents that outgrow the memory of a live server, with one rank or two."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server
from testbed import metrics

pytestmark = pytest.mark.live

AGENTS, TURNS, CONTEXT = 8, 6, 1000
FLAGS = (
    *("--enable-gdn-cache", "--gdn-cache-max-hold-seconds", 60),
    *("--max-total-tokens", 5 * CONTEXT, "--max-mamba-cache-size", 40),
    *("--enable-metrics", "--enable-metrics-for-all-schedulers"),
)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_requests_are_held_back_and_for_the_same_time_on_every_rank(tmp_path, ranks):
    model = build_model(tmp_path, "qwen3_next")
    env = {"SGLANG_ENABLE_RANK_CONSENSUS_CHECKER": "1"}
    with Server(model, *FLAGS, "--tp-size", ranks, env=env) as server:
        client = Client(server)

        def agent(number, prompt):
            for _ in range(TURNS):
                reply = client.ask(prompt, 3 + 2 * number, sampling={"ignore_eos": True})
                prompt = [*prompt, *reply["output_ids"], *prompt[:4]]
                time.sleep(0.1)

        with ThreadPoolExecutor(AGENTS) as pool:
            list(pool.map(agent, range(AGENTS), [client.tokens(CONTEXT) for _ in range(AGENTS)]))
        server.flush()
        held, seconds, held_now = (
            [sample.value for sample in metrics.samples(server, f"sglang:gdn_cache_{name}")]
            for name in ("held_back_total", "held_back_seconds_total", "held_back")
        )
    assert held == [held[0]] * ranks and held[0] > 0
    # Clocks of their own would differ by microseconds at the least.
    assert seconds == [seconds[0]] * ranks and seconds[0] > 0
    assert held_now == [0] * ranks
    assert any("held_seconds" in reply["meta_info"]["gdn_cache"] for _, reply in client.answers)
    # How many hit depends on the machine's speed. tests/engine/test_overload.py has its own clock.
    assert any(cached(reply) > CONTEXT / 2 for _, reply in client.answers)
    torch.set_num_threads(1)
    assert client.worst_error(Reference(model)) < TOLERANCE
