"""Qwen4-Exp, whose slots also hold an n-gram and a window for each per-layer embedding (PLE).

Every prefix is longer than the budget of its sparse attention, so that the index keys matter too.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
import shutil
from collections import Counter

import pytest
from safetensors.torch import load_file, save_file

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.replay.geometry import load_model
from testbed import metrics
from testbed.soak import Config
from tests.live import faults, part_faults
from tests.live.part_faults import PARTS
from tests.live.test_families import TWO_RANKS
from tests.live.test_modes import TO_THE_END, image
from tests.live.test_recipes import RING, Session, assert_soaks, follow_replies
from tests.live.test_safety import AdministeredServer
from tests.mooncake_cluster import open_cluster

pytestmark = pytest.mark.live
slow = pytest.mark.slow

DEPTH, TOKENS = 1280, 4096
FLAGS = (
    *("--enable-gdn-cache", "--enable-metrics", "--enable-streaming-session"),
    *("--chunked-prefill-size", DEPTH + 192),
    *("--max-mamba-cache-size", 12, "--max-total-tokens", TOKENS),
    *("--enable-hierarchical-cache", "--hicache-ratio", 4, "--hicache-storage-backend", "file"),
    *("--hicache-storage-prefetch-policy", "wait_complete"),
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"), "qwen4_exp")


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@contextlib.contextmanager
def serving(model, folder, *flags, **env):
    env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(folder / "storage")
    with AdministeredServer(model, *FLAGS, *flags, env=env) as server:
        yield server


@pytest.fixture(scope="class")
def planted(tmp_path_factory):
    return faults.switch_in(tmp_path_factory.mktemp("faults"), part_faults.__name__)


def hints(*depths):
    return {"custom_params": {"gdn_checkpoints": list(depths)}}


def after_a_hint(client):
    """The second of three snapshots in one forward."""
    client.ask(prompt := client.tokens(DEPTH + 100), sampling=hints(640, DEPTH))
    return prompt[:DEPTH]


def near_a_prompts_end(client):
    client.ask(prompt := client.tokens(DEPTH + 30))
    return prompt[:DEPTH]


def after_a_chunk(client):
    client.ask(prompt := client.tokens(DEPTH + 300), sampling=hints(DEPTH + 192))
    return prompt[: DEPTH + 192]


def promoted(client):
    prompt = client.tokens(DEPTH - 9)
    return (prompt + client.ask(prompt, 10, sampling=TO_THE_END)["output_ids"])[:DEPTH]


def copied_in_decode(client):
    prompt = client.tokens(DEPTH - 9)
    return (prompt + client.ask(prompt, 25, sampling=TO_THE_END)["output_ids"])[:DEPTH]


CHECKPOINTS = after_a_hint, near_a_prompts_end, after_a_chunk, promoted, copied_in_decode
TIERS = "device", "host", "storage"


def slow_but(cases, *quick):
    return [pytest.param(*case, marks=() if case in quick else slow) for case in cases]


def hit(client, checkpoint, tier):
    """A prompt and its reply, which has hit that kind of checkpoint in that tier."""
    client.server.flush()
    prefix = checkpoint(client)
    if tier == "host":  # A prompt that takes nearly all of the device's KV.
        client.server.generate(client.tokens(TOKENS - 200), 1, logprobs=False)
    elif tier == "storage":
        client.server.flush()
    reply = client.server.generate(prompt := prefix + client.tokens(3), 4)
    assert (cached(reply), reply["meta_info"]["gdn_cache"]["tier"]) == (len(prefix), tier)
    return prompt, reply


def logprobs(reply):
    return [p for top in reply["meta_info"]["output_top_logprobs"] for p, *_ in top]


class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(model, planted, tmp_path_factory):
        with serving(model, tmp_path_factory.mktemp("server"), **planted[1]) as server:
            yield server

    @pytest.fixture
    @staticmethod
    def client(server, request):
        return Client(server, request.node.name)

    @pytest.mark.parametrize(
        ("checkpoint", "tier"),
        slow_but(itertools.product(CHECKPOINTS, TIERS), (after_a_hint, "storage")),
    )
    def test_a_hit_has_the_logprobs_of_a_miss(self, client, reference, checkpoint, tier):
        prompt, reply = hit(client, checkpoint, tier)
        miss = client.server.generate(prompt, 4, cache_salt="another")
        assert reference.difference(prompt, reply) < TOLERANCE
        assert cached(miss) == 0
        assert logprobs(reply) == pytest.approx(logprobs(miss), abs=TOLERANCE)

    @pytest.mark.parametrize(
        ("fault", "tier"),
        slow_but(
            [
                *((f"restore without {part}", "device") for part in PARTS),
                *((f"snapshot without {part}", "device") for part in PARTS[2:]),
                *((f"load without {part}", "host") for part in (*PARTS, "index keys")),
                *((f"fetch without {part}", "storage") for part in (*PARTS, "index keys")),
            ],
            ("snapshot without n-gram", "device"),
        ),
    )
    def test_a_part_that_is_left_out_changes_them(self, client, reference, switch, fault, tier):
        switch.write_text(fault)
        assert reference.difference(*hit(client, after_a_hint, tier)) > TOLERANCE

    @pytest.mark.parametrize("fault", ["", "cold n-gram of zeros"])
    def test_a_cold_n_gram_holds_end_of_text_tokens(self, client, reference, switch, fault):
        switch.write_text(fault)
        client.ask(client.tokens(2), 4)
        assert (client.worst_error(reference) > TOLERANCE) == bool(fault)

    @slow
    def test_a_hit_at_the_end_of_an_image_has_the_logprobs_of_a_miss(self, client):
        """SGLang's n-grams see other ids for an image than `transformers` does."""
        slot = [SPECIAL_IDS[f"<|{name}|>"] for name in ("vision_start", "image_pad", "vision_end")]
        ask = functools.partial(client.server.generate, image_data=[image(0)[1]])
        tokens = ask(slot, 1)["meta_info"]["prompt_tokens"]
        opening = client.tokens(128 - tokens) + slot
        ask(opening + client.tokens(30))
        prompt = opening + client.tokens(3)
        reply, miss = ask(prompt), ask(prompt, cache_salt="another")
        assert (cached(reply), cached(miss)) == (128, 0)
        assert logprobs(reply) == pytest.approx(logprobs(miss), abs=TOLERANCE)

    @slow
    @pytest.mark.parametrize("fault", ["", "load without index keys"])
    def test_forks_of_long_prompts_stay_right_as_they_move(self, client, reference, switch, fault):
        """Here a node's KV and its state also change tiers apart, and nodes split on the host."""
        client.server.flush()
        switch.write_text(fault)
        rng, tiers = random.Random(0), Counter()
        prompts = [client.tokens(DEPTH + 200) for _ in range(5)]
        for _ in range(20):
            forks = [
                each[: rng.randrange(DEPTH, len(each) + 1)] + client.tokens(rng.choice((3, 70)))
                for each in rng.sample(prompts, 2)
            ]
            prompts += forks
            replies = client.ask_together(forks, 2)
            tiers.update(reply["meta_info"]["gdn_cache"].get("tier") for reply in replies)
        assert min(tiers["device"], tiers["host"]) > 3
        assert (client.worst_error(reference) > TOLERANCE) == bool(fault)

    @slow
    def test_a_streaming_sessions_turns_start_on_whole_groups(self, server, reference):
        (session := Session(server, 0)).chat()
        assert any(cached(reply) for _, reply in session.client.answers)
        assert session.client.worst_error(reference) < TOLERANCE

    @slow
    def test_no_state_crosses_a_change_to_a_buffer_alone(self, client, model, tmp_path):
        """The constants of the n-grams' hash are in the checkpoint, but are no parameters."""
        other = shutil.copytree(model, tmp_path / "other")
        weights = load_file(other / "model.safetensors")
        weights = {k: v + 2 if "layer_multipliers" in k else v for k, v in weights.items()}
        save_file(weights, other / "model.safetensors", {"format": "pt"})
        prompt, _ = hit(client, promoted, "storage")
        client.server.flush()
        client.server.post("/update_weights_from_disk", {"model_path": str(other)})
        try:
            assert Reference(other).difference(prompt, client.ask(prompt, 4)) < TOLERANCE
        finally:
            client.server.post("/update_weights_from_disk", {"model_path": str(model)})


def assert_every_tier_is_right(server, reference, checkpoints=(after_a_hint, copied_in_decode)):
    client = Client(server)
    for checkpoint, tier in itertools.product(checkpoints, TIERS):
        assert reference.difference(*hit(client, checkpoint, tier)) < TOLERANCE


@slow
@pytest.mark.parametrize("flags", ["--hicache-storage-backend fast_file", "--tp-size 2"])
def test_every_tier_is_right_with(flags, model, reference, tmp_path):
    with serving(model, tmp_path, *flags.split()) as server:
        assert_every_tier_is_right(server, reference)


@slow
def test_every_tier_is_right_with_mooncake(model, reference, tmp_path):
    backend = "--hicache-storage-backend", "mooncake", "--hicache-storage-backend-extra-config"
    with open_cluster() as cluster, serving(model, tmp_path, *backend, cluster.config()) as server:
        assert_every_tier_is_right(server, reference)


@slow
def test_a_part_that_we_do_not_know_is_saved_by_cuts(model, reference, tmp_path):
    _, env = faults.switch_in(tmp_path, part_faults.__name__, "hide_the_windows")
    with serving(model, tmp_path, **env) as server:
        assert "a part that our snapshots do not write" in server.log.read_text()
        assert_every_tier_is_right(server, reference, CHECKPOINTS)


@slow
@pytest.mark.parametrize(
    "flags", [(), TWO_RANKS, ("--pp-size", 2)], ids=["one rank", "attention ranks", "stages"]
)
def test_the_soak_finds_nothing_wrong(model, reference, tmp_path, flags):
    config = Config(page=64, mixed=False, overlap="--pp-size" not in flags)
    with config.server(model, tmp_path, *flags) as server:
        assert_soaks(server, config, reference)


@slow
@pytest.mark.parametrize("flags", [(), (RING,)], ids=["plain", "ring"])
def test_a_verify_saves_every_part(flags, tmp_path):
    model = build_model(tmp_path / "model", "qwen4_exp_mtp")
    flags += ("--speculative-algorithm", "NEXTN", "--mamba-track-interval", 64)
    reference = Reference(model)
    with serving(model, tmp_path, *flags) as server:
        client, hits = follow_replies(server)
        assert client.worst_error(reference) < TOLERANCE
        accepted = [reply["meta_info"].get("spec_accept_length", 1) for _, reply in client.answers]
        assert max(accepted) > 1.1, "no draft was accepted, so nothing was tested"
        assert all(hit == 128 for depth, hit in hits.items() if depth >= 128), hits
        assert_every_tier_is_right(server, reference)


@slow
def test_a_replay_weighs_states_and_tokens_as_the_pools_do(model, tmp_path):
    """In bf16, as the model is served. The KV's pool also has a small ring for each request."""
    with serving(model, tmp_path, "--dtype", "bfloat16") as server:
        pools = {"states": 0, "kv": 0}
        for sample in metrics.samples(server, "sglang:gdn_cache_bytes"):
            pools[sample.labels["pool"]] += sample.value
    geometry = dataclasses.replace(load_model(str(model)), dtype_bytes=2).geometry()
    assert pools == {"states": 12 * geometry.state_bytes, "kv": TOKENS * geometry.token_bytes}
