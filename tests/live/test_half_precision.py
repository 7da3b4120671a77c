"""Servers as a GPU runs them: half precision, heads of 128, CUDA graphs, and each prefill kernel.

Rounding alone is then far past the fp32 tolerance, so a hit is held to the error that the same
server makes on the same prompts when they are cold. No step of ours may wait for the device.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import requests
import torch

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client, cached, error
from sglang_gdn_cache.harness.contestants import AHEAD, Contestant
from sglang_gdn_cache.harness.reference import Reference
from sglang_gdn_cache.harness.server import has_gpu
from testbed import next_turns
from tests.live import faults, syncs

pytestmark = pytest.mark.live

MOST_OVER_COLD = 2
HINTS = [37, 130, 201]
# The reply crosses TRACKED, where a decode or a verify saves.
PROMPT, REPLY, TRACKED = 250, 12, 256
KV_TOKENS = 4096
SMALL_POOLS = "--max-mamba-cache-size", 24, "--max-total-tokens", KV_TOKENS
TAILS = 70, 70, 70, 900
HINTED = {"ignore_eos": True, "custom_params": {"gdn_checkpoints": HINTS}}

BF16 = "--dtype", "bfloat16", "--chunked-prefill-size", 512, "--enable-metrics"
BASE = AHEAD.plus("bf16", *BF16, *SMALL_POOLS)
TRITON, FLASHINFER = (
    BASE.plus(kernel, "--linear-attn-prefill-backend", kernel)
    for kernel in ("triton", "flashinfer")
)
GRAPHED = BASE.graphed()
UNIFIED = BASE.plus("unified", "--enable-unified-memory")
HOST_TIER = BASE.plus("host tier", "--enable-hierarchical-cache", "--hicache-ratio", 8)
MTP = BASE.plus("MTP", "--speculative-algorithm", "NEXTN")


@dataclass(frozen=True)
class Launch:
    kind: str
    setting: Contestant


def case(name, kind, setting, marks=pytest.mark.slow):
    return pytest.param(Launch(kind, setting), id=name, marks=marks)


LAUNCHES = [
    case("6 heads, triton", "qwen3_5_6_heads", TRITON, marks=()),
    case("32 heads, triton", "qwen3_5_32_heads", TRITON),
    case("6 heads, flashinfer", "qwen3_5_6_heads", FLASHINFER),
    case("32 heads, flashinfer", "qwen3_5_32_heads", FLASHINFER),
    case("6 heads, graphed", "qwen3_5_6_heads", GRAPHED),
    case("32 heads, graphed", "qwen3_5_32_heads", GRAPHED),
    case("unified memory", "qwen3_5_6_heads", UNIFIED),
    case("host tier", "qwen3_5_6_heads", HOST_TIER),
    case("MTP with overlap", "qwen3_5_wide_mtp", MTP),
]


@pytest.fixture(scope="module", params=LAUNCHES)
def launch(request):
    setting = request.param.setting
    if setting in (FLASHINFER, GRAPHED) and not has_gpu():
        pytest.skip("needs a CUDA device")
    if setting is FLASHINFER and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("FlashInfer has no GDN prefill for this card")
    return request.param


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return faults.switch_in(tmp_path_factory.mktemp("faults"), syncs.__name__)


@pytest.fixture(scope="module")
def half(launch, planted, tmp_path_factory):
    model = build_model(tmp_path_factory.mktemp("model"), launch.kind)
    with launch.setting.plus("watched", **planted[1]).server(model) as server:
        yield server


def test_the_server_runs_what_was_asked_for(half, launch):
    """SGLang falls back quietly from a kernel, a graph or overlap that it cannot use."""
    log, setting = half.log.read_text(), launch.setting
    kernel = {TRITON.name: "triton", GRAPHED.name: "triton", FLASHINFER.name: "flashinfer"}
    assert f"saves at exact depths; {kernel.get(setting.name, '')}" in log
    assert ("CUDA graph end" in log) == has_gpu()
    assert ("inside breakable prefill CUDA graphs: on" in log) == (setting is GRAPHED)
    assert not requests.get(f"{half.url}/server_info", timeout=60).json()[
        "disable_overlap_schedule"
    ]
    reply = Client(half).ask(list(range(PROMPT)), 48, sampling=HINTED)
    assert (reply["meta_info"].get("spec_accept_length", 1) > 1.1) == (setting is MTP)
    if setting is GRAPHED:
        prefills = [line for line in half.log.read_text().splitlines() if "#new-seq" in line]
        assert "cuda graph: True" in prefills[-1]


def overfill(client, forks):
    """Hinted forks of any length that outgrow both pools, with no pause in which to tidy them."""
    rng, stems = random.Random(0), [client.tokens(180) for _ in range(4)]
    prompts = [rng.choice(stems) + client.tokens(rng.choice(TAILS)) for _ in range(forks)]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda prompt: client.ask(prompt, REPLY, sampling=HINTED), prompts)
    assert any(list(map(cached, replies)))


def hit_over_cold(server, setting):
    """The mean error of hits on three snapshots and a reply, over that of the same misses."""
    client = Client(server)
    prompt = client.tokens(PROMPT)
    server.flush()
    history = prompt + client.ask(prompt, REPLY, sampling=HINTED)["output_ids"]
    if setting is HOST_TIER:
        client.ask(client.tokens(KV_TOKENS - 30))  # It leaves no room for the others.
    shared = [*(prompt[:depth] for depth in HINTS), history[:-1]]
    prompts = [each + client.tokens(3) for each in shared]
    hits = [client.ask(each, 6) for each in prompts]
    if setting is HOST_TIER:  # It takes only the checkpoints that repay their transfer.
        assert any(hit["meta_info"]["gdn_cache"].get("tier") == "host" for hit in hits[:-1])
    else:
        *hinted, replied = map(cached, hits)
        assert hinted == HINTS
        assert replied == len(history) - 1 or (setting is MTP and replied == TRACKED)
    return over_cold(client, prompts, hits)


def over_cold(client, prompts, hits):
    reference = Reference(client.server.model)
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
def test_only_a_wrong_state_makes_a_hit_worse_than_a_miss(half, launch, switch, fault):
    switch.write_text(fault)
    ratio = hit_over_cold(half, launch.setting)
    print(f"{fault or 'no fault'}: {ratio:.2f} times the cold error")
    assert (ratio > MOST_OVER_COLD) == bool(fault)


@pytest.mark.parametrize("fault", ["", "restore skipped"])
def test_a_next_turn_that_was_computed_ahead_is_as_good_as_a_miss(half, switch, fault):
    """The fault is planted only while the guess runs, in two chunks."""
    half.flush()
    chat = next_turns.Chat(half, stream=False, chat_template_kwargs={"enable_thinking": False})
    switch.write_text(fault)
    with next_turns.guessed(half):
        chat.ask(100, 530)
    switch.write_text("")
    client, prompts = Client(half), [chat.next_prompt(3) for _ in range(4)]
    hits = [client.ask(each, 6) for each in prompts]
    assert len(prompts[0]) - cached(hits[0]) < 40
    ratio = over_cold(client, prompts, hits)
    print(f"ahead, {fault or 'no fault'}: {ratio:.2f} times the cold error")
    assert (ratio > MOST_OVER_COLD) == bool(fault)


def test_no_step_of_ours_waits_for_the_device(half, switch):
    half.flush()
    syncs.log_beside(switch).write_text("")
    overfill(Client(half), 24)
    assert syncs.found(switch, syncs.OURS) == set()
    assert syncs.found(switch, syncs.THEIRS), "SGLang waits for each result, so the watch is blind"


@pytest.mark.parametrize("fault", syncs.FAULTS)
def test_a_planted_wait_is_blamed_on_us(half, switch, fault):
    half.flush()
    syncs.log_beside(switch).write_text("")
    switch.write_text(fault)
    half.generate(range(PROMPT), 2)
    assert syncs.found(switch, syncs.OURS)
