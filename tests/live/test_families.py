"""Mamba2 and KDA models, whose prefills are cut, and data-parallel attention, under the soak."""

import contextlib
import json
from collections import Counter

import pytest
from safetensors.torch import load_file, save_file

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server
from sglang_gdn_cache.replay.geometry import load_geometry
from testbed import metrics
from testbed.soak import SLOTS, Config, soak
from tests.live import faults

pytestmark = [pytest.mark.live, pytest.mark.slow]

PLAIN = Config(page=1, mixed=False, overlap=True)
PAGED = Config(page=64, mixed=True, overlap=True)
GRIDS = {"nemotron_h": 128, "kimi_linear": 64}
FAULTS = ("one layer left out", "windows left out", "snapshot of the forward's end")
# SGLang divides these three among the ranks.
TWO_RANKS = (
    *("--tp-size", 2, "--attn-dp-size", 2),
    *("--chunked-prefill-size", 512),
    *("--max-mamba-cache-size", 2 * SLOTS),
    *("--max-running-requests", 2 * SLOTS),
)


@contextlib.contextmanager
def serve(kind, config, folder, *flags):
    """A server of the soak, with its judge and, unless it mixes steps, a switch for faults."""
    switch, env = (None, {}) if config.mixed else faults.switch_in(folder)
    server = config.server(build_model(folder / kind, kind), folder, *flags, env=env)
    server.reference, server.fault = Reference(server.model), switch
    with server:
        yield server


def require_a_clean_soak(server, config, replies=120):
    report = soak(server, config, server.reference, replies)
    print(report)
    assert not report.failures


def require_a_wrong_answer(server, fault):
    server.fault.write_text(fault)
    try:
        report = soak(server, PLAIN, server.reference, replies=60, seed=1)
    finally:
        server.fault.write_text("")
    print(fault, report.worst_error, len(report.failures))
    assert any("is wrong by" in failure for failure in report.failures)


def test_each_attention_rank_hits_in_its_own_pool(tmp_path):
    with serve("qwen3_5", PLAIN, tmp_path, *TWO_RANKS) as server:
        client = Client(server)
        prompt = client.tokens(440)
        hits = [cached(client.ask(prompt, 4, routed_dp_rank=rank)) for rank in (0, 0, 1, 1)]
        assert hits == [0, 424] * 2
        assert client.worst_error(server.reference) < TOLERANCE

        require_a_clean_soak(server, PLAIN)
        free = Counter()
        for sample in metrics.samples(server, "sglang:gdn_cache_slots"):
            free[sample.labels["dp_rank"]] += sample.value * (sample.labels["role"] == "free")
        assert free == {"0": SLOTS, "1": SLOTS}
        require_a_wrong_answer(server, "one layer left out")


@pytest.mark.parametrize("kind", GRIDS)
def test_pages_and_mixed_steps_keep_the_answer(kind, tmp_path):
    with serve(kind, PAGED, tmp_path) as server:
        require_a_clean_soak(server, PAGED)


def as_omni(text_model, folder):
    """The same model inside Nemotron's multimodal class, with a vision tower that never runs."""
    folder.mkdir()
    weights = load_file(text_model / "model.safetensors")
    save_file({f"language_model.{n}": w for n, w in weights.items()}, folder / "model.safetensors")
    name = "NemotronH_Nano_Omni_Reasoning_V3"
    config = {
        "architectures": [name],
        "model_type": name,
        "llm_config": json.loads((text_model / "config.json").read_text()),
        "vision_config": {"args": {"model": "vit_small_patch16_224"}},
        "vit_hidden_size": 384,
        "projector_hidden_size": 64,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for file in text_model.glob("tokenizer*"):
        (folder / file.name).symlink_to(file)
    return folder


def test_a_nested_configs_chunk_size_sets_the_grid(tmp_path):
    """SGLang's scheduler looks for it in the outer config, and takes 64. The kernel has 128."""
    model = build_model(tmp_path / "text", "nemotron_h")
    with Server(as_omni(model, tmp_path / "omni"), "--enable-gdn-cache") as server:
        client = Client(server)
        prompt = client.tokens(220)
        hits = [cached(client.ask(prompt, 4)) for _ in range(2)]
        assert client.worst_error(Reference(model)) < TOLERANCE
        assert hits == [0, 128]


@pytest.mark.parametrize("kind", GRIDS, scope="class")
class TestFamily:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(kind, tmp_path_factory):
        with serve(kind, PLAIN, tmp_path_factory.mktemp(kind)) as server:
            yield server

    def test_the_soak_finds_nothing_wrong(self, server):
        assert "is cut to save more" in server.log.read_text()
        require_a_clean_soak(server, PLAIN)

    def test_snapshots_lie_on_the_models_grid_wherever_a_row_starts(self, server, kind):
        server.flush()
        client, grid = Client(server), GRIDS[kind]
        opening = client.tokens(30)
        history = opening + client.ask(opening, 8, sampling={"ignore_eos": True})["output_ids"]
        # The second row of this batch starts off the grid, both in its prompt and in the batch.
        prompts = [client.tokens(21), history + client.tokens(215)]
        body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}
        assert [cached(reply) for reply in server.post("/generate", body).json()] == [0, 37]
        assert cached(client.ask(prompts[1][:-4] + client.tokens(9), 4)) == 37 + 200 // grid * grid
        assert client.worst_error(server.reference) < TOLERANCE

    def test_a_hint_is_cut_to_its_token(self, server):
        server.flush()
        client = Client(server)
        prompt = client.tokens(500)
        client.ask(prompt, sampling={"custom_params": {"gdn_checkpoints": [2, 201]}})
        assert [cached(client.ask(prompt[:n] + client.tokens(3), 4)) for n in (201, 2)] == [201, 2]
        assert client.worst_error(server.reference) < TOLERANCE

    def test_a_replay_weighs_states_and_tokens_as_the_pools_do(self, server):
        pools = Counter()
        for sample in metrics.samples(server, "sglang:gdn_cache_bytes"):
            pools[sample.labels["pool"]] += sample.value
        geometry = load_geometry(str(server.model))
        assert pools == {"states": SLOTS * geometry.state_bytes, "kv": 4096 * geometry.token_bytes}

    @pytest.mark.parametrize("fault", FAULTS)
    def test_a_planted_fault_fails_the_soak(self, server, fault):
        require_a_wrong_answer(server, fault)
