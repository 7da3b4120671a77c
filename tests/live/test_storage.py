"""The storage back ends on live servers that share a folder, or a Mooncake store."""

import contextlib
import resource
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from sglang_gdn_cache.cpu.model import build_adapter
from sglang_gdn_cache.harness.client import Client
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from tests.live.test_safety import AdministeredServer
from tests.mooncake_cluster import open_cluster

pytestmark = pytest.mark.live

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
    def start(*flags, seed=0, **variables):
        env = {
            "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder),
            "SGLANG_ENABLE_RANK_CONSENSUS_CHECKER": "1",
            **variables,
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


def with_columns_rolled(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights = {k: v.roll(32, 1) if "out_proj" in k else v for k, v in weights.items()}
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    return other


@pytest.mark.slow
def test_a_conversation_hits_in_storage_after_a_flush(serve, reference):
    with serve() as client:
        assert outcome(client, store(client), reference) == HIT


@pytest.mark.slow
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


@pytest.mark.slow
def test_no_state_crosses_parallelism_or_dtype(serve, reference):
    with serve() as client:
        prompt = store(client)
    with serve("--tp-size", 2, seed=1) as client:
        assert outcome(client, prompt, reference) == MISMATCH
        assert outcome(client, store(client), reference) == HIT
    with serve("--dtype", "bfloat16") as client:
        assert outcome(client, prompt, None) == MISMATCH


@pytest.mark.slow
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
        client.server.post("/unload_lora_adapter", {"lora_name": "a"})
        build_adapter(adapter, seed=2)
        client.server.post("/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter)})
        reloaded = Reference(model, adapter=adapter)
        assert outcome(client, prompt, reloaded, lora_path="a") == ("new_prompt", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--enable-unified-memory", "--hicache-storage-backend fast_file"]
)
def test_neither_flipped_bits_nor_old_weights_give_a_hit(
    serve, folder, model, reference, tmp_path, flags
):
    with serve(*flags.split(), "--page-size", 64) as client:
        prompt = store(client)
        for path in folder.rglob("[!s]*.mamba*"):
            data = path.read_bytes()
            path.write_bytes(data[:64] + bytes(byte ^ 0x80 for byte in data[64:]))
        assert outcome(client, prompt, reference) == ("storage_damaged", "storage")

        prompt = store(client)
        client.server.post("/update_weight_version", {"new_version": "only a label"})
        assert outcome(client, prompt, reference) == HIT

        other = with_columns_rolled(model, tmp_path)
        client.server.flush()
        client.server.post("/update_weights_from_disk", {"model_path": str(other)})
        assert outcome(client, prompt, Reference(other)) == MISMATCH
        assert reference.difference(prompt, client.answers[-1][1]) > TOLERANCE


def with_signs_flipped(stored):
    """A Mooncake object of other data, which keeps its checksum."""
    return bytes(byte ^ 0x80 for byte in stored[:-16]) + stored[-16:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "reasons"),
    [
        ("--enable-unified-memory", ["storage_damaged"]),
        ("--tp-size 2", ["storage_damaged", "not_loaded"]),
    ],
    ids=["unified", "two ranks"],
)
def test_mooncake_serves_only_sound_objects_of_the_same_weights(
    serve, model, reference, tmp_path, flags, reasons
):
    backend = "--hicache-storage-backend", "mooncake", "--hicache-storage-backend-extra-config"
    with (
        open_cluster() as cluster,
        serve(*backend, cluster.config(), *flags.split(), "--page-size", 64) as client,
    ):
        assert outcome(client, store(client), reference) == HIT

        # A report holds the first rank's findings.
        for rank, reason in enumerate(reasons):
            prompt = store(client)
            cluster.alter(f"_{rank}_temporal", with_signs_flipped)
            assert outcome(client, prompt, reference) == (reason, "storage")
            client.server.flush()
            assert outcome(client, prompt, reference) == HIT

        other = with_columns_rolled(model, tmp_path)
        client.server.flush()
        client.server.post("/update_weights_from_disk", {"model_path": str(other)})
        assert outcome(client, prompt, updated := Reference(other)) == ("new_prompt", None)
        assert reference.difference(prompt, client.answers[-1][1]) > TOLERANCE
        client.server.flush()
        assert outcome(client, prompt, updated) == HIT


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["file", "fast_file"])
def test_a_store_of_0ef5001_opens_once_it_is_vouched_for(
    serve, folder, model, reference, tmp_path, monkeypatch, backend
):
    archive, old = tmp_path / "old.tar", tmp_path / "old"
    export = ["git", "archive", "--output", archive, "0ef5001", "sglang_gdn_cache"]
    if subprocess.run(export, cwd=Path(__file__).parents[2]).returncode:
        pytest.skip("this checkout has no history")
    shutil.unpack_archive(archive, old, filter="data")
    adapter = build_adapter(tmp_path / "adapter")
    flags = "--hicache-storage-backend", backend, "--page-size", 64
    flags += "--enable-lora", "--lora-paths", f"a={adapter}"
    with monkeypatch.context() as patch:
        patch.chdir(old)
        with serve(*flags, PYTHONPATH=str(old)) as client:
            prompts = store(client), store(client), store(client, lora_path="a")
    written = {path: path.read_bytes() for path in folder.rglob("*.bin")}
    with serve(*flags) as client:
        assert outcome(client, prompts[0], reference) == ("storage_unadopted", "storage")
    assert {path: path.read_bytes() for path in written} == written
    with serve(*flags, "--gdn-cache-adopt-store"):
        pass
    with serve(*flags) as client:
        assert outcome(client, prompts[1], reference) == HIT
        assert outcome(client, prompts[2], Reference(model, adapter=adapter), lora_path="a") == HIT
