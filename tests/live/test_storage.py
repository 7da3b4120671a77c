"""`--hicache-storage-backend file` on live servers that share a folder."""

import contextlib
import resource
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file

from sglang_gdn_cache.cpu.model import build_adapter
from sglang_gdn_cache.harness.client import Client
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from tests.live.test_safety import AdministeredServer

pytestmark = [pytest.mark.live, pytest.mark.slow]

FLAGS = (
    *("--enable-gdn-cache", "--enable-hierarchical-cache", "--hicache-storage-backend", "file"),
    *("--max-mamba-cache-size", 30, "--max-total-tokens", 6016),
    # SGLang's default stops waiting after a second, which a busy test machine may need.
    *("--hicache-storage-prefetch-policy", "wait_complete"),
)
HIT, MISMATCH = ("hit", "storage"), ("storage_mismatch", "storage")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "storage"


@pytest.fixture
def serve(folder, model):
    @contextlib.contextmanager
    def start(*flags, seed=0):
        env = {
            "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder),
            "SGLANG_ENABLE_RANK_CONSENSUS_CHECKER": "1",
        }
        with AdministeredServer(model, *FLAGS, *flags, env=env) as server:
            yield Client(server, seed)

    return start


def store(client, **options):
    """The next prompt of a conversation whose first turn is in storage, and nowhere else."""
    prompt = client.tokens(400)
    reply = client.ask(prompt, 40, sampling={"ignore_eos": True}, **options)
    client.server.flush()  # It waits for the writes.
    return prompt + reply["output_ids"] + client.tokens(30)


def outcome(client, prompt, reference, **options):
    reply = client.ask(prompt, 4, **options)
    if reference is not None:
        assert reference.difference(prompt, reply) < TOLERANCE
    report = reply["meta_info"]["gdn_cache"]
    assert report["restored"] >= 384 if report["reason"] == "hit" else not report["restored"]
    return report["reason"], report.get("tier") or report.get("lost_in")


def test_a_conversation_outlives_its_server_and_survives_what_befalls_the_files(
    serve, folder, reference
):
    with serve() as first:
        before_restart = store(first)
    with serve(seed=1) as client:
        assert outcome(client, before_restart, reference) == HIT
        with serve(seed=2) as second:
            assert outcome(client, store(second), reference) == HIT

        prompt = store(client)
        for path in folder.glob("*.mamba*"):
            path.write_bytes(path.read_bytes()[:-9])
        assert outcome(client, prompt, reference) == ("storage_damaged", "storage")

        # No file may grow past this size, which holds a page of KV but not a state.
        workers = psutil.Process(client.server.process.pid).children()
        limit = max(path.stat().st_size for path in folder.iterdir()) // 2
        for worker in workers:
            worker.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        assert outcome(client, store(client), reference)[0] != "hit"
        client.server.flush()
        for worker in workers:
            worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert outcome(client, store(client), reference) == HIT


def test_no_state_crosses_parallelism_or_dtype(serve, reference):
    with serve() as client:
        prompt = store(client)
    with serve("--tp-size", 2, seed=1) as client:
        assert outcome(client, prompt, reference) == MISMATCH
        assert outcome(client, store(client), reference) == HIT
    with serve("--dtype", "bfloat16") as client:
        assert outcome(client, prompt, None) == MISMATCH


def test_no_state_crosses_adapters_even_at_one_path(serve, model, reference, tmp_path):
    adapter = build_adapter(tmp_path / "adapter")
    flags = "--enable-lora", "--lora-paths", f"a={adapter}"
    with serve(*flags) as client:
        prompt = store(client, lora_path="a")
        assert outcome(client, prompt, reference) == ("new_prompt", None)
        assert outcome(client, prompt, Reference(model, adapter=adapter), lora_path="a") == HIT
    build_adapter(adapter, seed=1)
    with serve(*flags) as client:
        assert outcome(client, prompt, Reference(model, adapter=adapter), lora_path="a") == MISMATCH


def test_updated_weights_miss_what_the_old_ones_stored(serve, model, reference, tmp_path):
    with serve("--enable-unified-memory", "--page-size", 64) as client:
        prompt = store(client)
        assert outcome(client, prompt, reference) == HIT

        other = shutil.copytree(model, tmp_path / "other")
        weights = load_file(other / "model.safetensors")
        weights = {k: v * 2 if k.endswith("in_proj_b.weight") else v for k, v in weights.items()}
        save_file(weights, other / "model.safetensors", {"format": "pt"})
        client.server.flush()
        client.server.post("/update_weights_from_disk", {"model_path": str(other)})
        assert outcome(client, prompt, Reference(other)) == MISMATCH
        assert reference.difference(prompt, client.answers[-1][1]) > TOLERANCE
