"""Checkpoints in files: across restarts, and past damage, other weights and a full disk."""

import errno
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_lora

from sglang_gdn_cache.core.reporting.reasons import Tier
from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity, digest_of_weights
from tests.engine.tiered import UNIFIED, open_tiers
from tests.races.rig import text

PAGES = {"page_size": 16}
HIT, MISMATCH = (480, "hit", "storage"), (0, "storage_mismatch", "storage")
OLD_STORES = Path(__file__).with_name("stores_of_0ef5001.tar.gz")
"""What commit 0ef5001 left after `ask(text(500))` under `PAGES`, in a folder for each back end."""


@pytest.fixture(params=["file", "fast_file"])
def backend(request):
    return PAGES | {"hicache_storage_backend": request.param}


@pytest.fixture
def folder(tmp_path, tmp_path_factory, backend):
    """With the checkpoints of one prompt, of which that at 480 serves its first 490 tokens."""
    written = tmp_path_factory.getbasetemp() / f"{backend['hicache_storage_backend']} store"
    if not written.exists():
        with open_tiers(folder=written, **backend) as tiers:
            tiers.ask(text(500))
    return shutil.copytree(written, tmp_path / "store")


only_file = pytest.mark.parametrize("backend", ["file"], indirect=True)


def outcome(tiers):
    report = tiers.ask(text(490))
    return report["restored"], report["reason"], report.get("tier") or report.get("lost_in")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [{}, UNIFIED | PAGES], ids=["two pools", "unified"])
def test_a_conversation_hits_after_a_restart(tmp_path, flags):
    with open_tiers(folder=tmp_path, **flags) as tiers:
        tiers.ask(text(512))
    with open_tiers(folder=tmp_path, **flags) as tiers:
        reports = [tiers.ask(text(530)) for _ in range(2)]
        assert reports[0]["restored"] == 512
        assert [report["tier"] for report in reports] == ["storage", "device"]
        assert tiers.core.stats.tier_restores[Tier.STORAGE] == 1
        assert tiers.ask(text(530), cache_salt="another")["restored"] == 0


def test_a_fetch_goes_on_below_a_checkpoint_that_is_on_the_device_alone(tmp_path):
    with open_tiers(folder=tmp_path, **PAGES) as tiers:
        tiers.ask(text(900))
    with open_tiers(folder=tmp_path, hicache_write_policy="write_back", **PAGES) as tiers:
        tiers.ask(text(320))
        assert tiers.ask(text(890))["restored"] == 880


@only_file
def test_a_fetched_state_serves_kv_that_is_on_the_device(folder):
    with open_tiers(folder=folder, hicache_write_policy="write_back", **PAGES) as tiers:
        with mock.patch.object(tiers.cache.storage, "open", return_value=False):
            tiers.ask(text(900))
        assert outcome(tiers) == (480, "hit", "storage")


def test_another_models_state_is_a_miss_and_stays_for_its_owner(folder, backend):
    for other in {"weight": 2.0}, {"mamba_ssm_dtype": "bfloat16"}, {"quantization": "fp8"}:
        with open_tiers(folder=folder, **backend, **other) as tiers:
            assert outcome(tiers) == MISMATCH, other
    with open_tiers(folder=folder, **backend) as tiers:
        assert outcome(tiers) == HIT


def test_without_the_identity_that_state_would_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr(Identity, "compute", lambda _: "0" * 32)
    with pytest.raises(AssertionError, match="a wrong state"):
        for weight in 1.0, 2.0:
            with open_tiers(folder=tmp_path, weight=weight, **PAGES) as tiers:
                tiers.ask(text(500))


@only_file
def test_another_layout_of_pages_is_a_miss(folder):
    with open_tiers(folder=folder, **PAGES) as tiers:
        tiers.cache.host._kv.storage_format_tag = "hnd"  # As SGLANG_USE_HND_KVCACHE=1 does.
        assert outcome(tiers) == MISMATCH


@only_file
def test_another_draft_is_a_miss(tmp_path, backend):
    for weight, expected in (1, "new_prompt"), (1, "hit"), (2, "storage_mismatch"):
        with open_tiers(folder=tmp_path, **backend) as tiers:
            model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
            model.weight.fill_(weight)
            draft = SimpleNamespace(model=model, model_config=tiers.scheduler.model_config)
            worker = SimpleNamespace(weight_update_runners=lambda d=draft: [("draft", d)])
            tiers.scheduler.weight_updater.draft_worker = worker
            assert tiers.ask(text(497))["reason"] == expected


def test_the_next_revision_of_a_hub_adapter_is_a_miss(tmp_path):
    named = [LoRARef(lora_id="a", lora_name="a", lora_path="someone/adapter")]
    for weight, expected in (1, "new_prompt"), (1, "hit"), (2, "storage_mismatch"):
        adapter = SimpleNamespace(
            scaling=1.0,
            layers=[SimpleNamespace(weights={"lora_A": torch.full((4, 4), weight)})],
            embedding_layers={},
            added_tokens_embeddings={},
        )
        runner = {"lora_manager": SimpleNamespace(loras={"a": adapter})}
        with open_tiers(folder=tmp_path, runner=runner, lora_paths=named, **PAGES) as tiers:
            assert get_lora().lora_paths == named
            assert tiers.ask(text(497), lora_id="a")["reason"] == expected


def test_new_weights_have_files_of_their_own(folder, backend):
    with open_tiers(folder=folder, **backend) as tiers:
        assert outcome(tiers) == HIT
        tiers.update(2.0, flush_cache=True)
        assert outcome(tiers) == MISMATCH
        tiers.flush()
        assert outcome(tiers) == (464, "hit", "storage")  # What that miss has stored.
        tiers.update(1.0, flush_cache=False)
        assert outcome(tiers) == HIT


@only_file
@pytest.mark.parametrize(
    "steps", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3, 4))]
)
def test_transfers_in_flight_at_an_update_leave_no_wrong_state(folder, steps):
    with open_tiers(folder=folder, **PAGES) as tiers:
        tiers.submit(text(500, seed=1), 40)
        for _ in range(steps):
            tiers.step()
        tiers.submit(text(490))
        tiers.update(2.0)
        tiers.drain()
        tiers.ask(text(490))
        for weight in 2.0, 1.0:
            tiers.update(weight)
            tiers.ask(text(500, seed=1) + [1] * 45)
        assert outcome(tiers) == HIT


@only_file
def test_storage_is_not_used_while_a_trainer_may_write_the_weights(folder):
    before = contents(folder)
    with open_tiers(folder=folder, **PAGES) as tiers:
        tiers.update(1.0, "begin_weight_update")
        tiers.ask(text(300, seed=1))
        tiers.model.weight.fill_(2.0)  # As over RDMA.
        tiers.ask(text(500, seed=2))
        assert contents(folder) == before
        tiers.update(2.0, "end_weight_update")
        assert outcome(tiers) == MISMATCH


@only_file
def test_a_new_version_label_changes_nothing(folder):
    with open_tiers(folder=folder, **PAGES) as tiers:
        tiers.ask(text(300, seed=1))
        tiers.send(io_struct.UpdateWeightVersionReqInput(new_version="next"))
        assert outcome(tiers) == HIT
        assert tiers.ask(text(300, seed=1))["tier"] == "device"


def cut(data):
    return data[: len(data) // 2]


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def of_a_later_format(data):
    return data[:8] + bytes([data[8] + 1]) + data[9:]


@pytest.mark.parametrize(
    ("damage", "is_state"),
    [(flipped, True), (cut, False)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [(flipped, False), (cut, True), (of_a_later_format, True)]
    ],
)
def test_a_damaged_file_is_a_miss_and_is_written_anew(folder, backend, damage, is_state):
    for path, data in contents(folder).items():
        if not path.name.startswith("sign") and (".mamba" in path.name) == is_state:
            path.write_bytes(damage(data))
    with open_tiers(folder=folder, **backend) as tiers:
        assert tiers.ask(text(496))["reason"] == "storage_damaged"
        tiers.flush()
        assert outcome(tiers) == HIT


def test_a_full_disk_stops_nothing(tmp_path, backend):
    full = mock.patch.object(os, "replace", side_effect=OSError(errno.ENOSPC, "No space left"))
    with open_tiers(folder=tmp_path, **backend) as tiers:
        with full:
            tiers.ask(text(500))
            tiers.flood(5)
            assert outcome(tiers) == (480, "hit", "host")
        assert contents(tmp_path) == {}
        tiers.ask(text(500, seed=1))
        tiers.flush()
        assert tiers.ask(text(490, seed=1))["tier"] == "storage"


def test_a_low_disk_stops_writes_and_deletes_nothing(folder, backend):
    before = contents(folder)
    disk = {"f_frsize": 4096, "f_blocks": 10**6, "f_files": 10**6}
    with open_tiers(folder=folder, **backend) as tiers:
        for seed, (blocks, inodes) in enumerate([(10**4, 10**6), (10**6, 10**4)], start=1):
            low = SimpleNamespace(**disk, f_bavail=blocks, f_favail=inodes)
            with mock.patch.object(os, "statvfs", return_value=low):
                tiers.ask(text(500, seed))
                assert contents(folder) == before
                tiers.flush()
                assert outcome(tiers) == HIT
        tiers.ask(text(500, seed=3))
        assert contents(folder).keys() > before.keys()


def test_files_and_folders_are_private(tmp_path, backend):
    tmp_path.chmod(0o755)
    for root in tmp_path, tmp_path / "new":
        with open_tiers(folder=root, **backend) as tiers:
            tiers.ask(text(500))
        assert {path.stat().st_mode & 0o077 for path in [root, *root.rglob("*")]} == {0}


@only_file
def test_a_folder_that_holds_other_things_keeps_its_mode(tmp_path, backend):
    (notes := tmp_path / "notes.txt").write_text("mine")
    tmp_path.chmod(0o755)
    with open_tiers(folder=tmp_path, **backend) as tiers:
        tiers.ask(text(500))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755 and notes.read_text() == "mine"
    assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("*.bin")} == {0}


def test_a_start_clears_what_a_crash_left_half_written(folder, backend):
    before = contents(folder)
    page = next(iter(before))
    for name in f".{'c' * 32}.tmp", f"{page.name}.tmp.7.8.{'c' * 32}":
        page.with_name(name).write_bytes(b"half")
    with open_tiers(folder=folder, **backend):
        assert contents(folder) == before


@pytest.fixture
def old_store(tmp_path, backend):
    shutil.unpack_archive(OLD_STORES, tmp_path, filter="data")
    return tmp_path / backend["hicache_storage_backend"]


def adopting():
    return mock.patch.dict(os.environ, SGLANG_GDN_CACHE_ADOPT_STORE="1")


def test_an_old_store_is_an_untouched_miss(old_store, backend):
    before = contents(old_store)
    with open_tiers(folder=old_store, **backend) as tiers:
        assert outcome(tiers) == (0, "storage_unadopted", "storage")
    assert contents(old_store).items() > before.items()


def test_an_old_store_opens_whole_after_one_start_that_vouches_for_it(old_store, backend):
    pages = [path for path in contents(old_store) if not path.name.startswith("sign")]
    with adopting(), open_tiers(folder=old_store, **backend):
        pass
    assert sum(not path.name.startswith("sign") for path in contents(old_store)) == len(pages)
    with open_tiers(folder=old_store, **backend) as tiers:
        assert outcome(tiers) == HIT
    # A flag that stays in the launch line does not vouch for the next weights.
    with adopting(), open_tiers(folder=old_store, weight=2.0, **backend) as tiers:
        assert outcome(tiers) == MISMATCH


@only_file
def test_adoption_takes_neither_another_models_files_nor_damaged_ones(old_store, backend):
    before = contents(old_store)
    with adopting(), open_tiers(folder=old_store, weight=2.0, **backend):
        assert contents(old_store) == before
    for path in old_store.glob("[!s]*.mamba*"):
        path.write_bytes(flipped(before[path]))
    with adopting(), open_tiers(folder=old_store, **backend) as tiers:
        assert outcome(tiers)[0] == 0


def test_a_running_server_refuses_the_back_ends_that_a_launch_refuses(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    with open_tiers(**PAGES) as tiers:

        def attach(name):
            request = io_struct.AttachHiCacheStorageReqInput(hicache_storage_backend=name)
            return tiers.scheduler.attach_hicache_storage_wrapped(request)

        for name in "shm", "sim":
            reply = attach(name)
            assert not reply.success and "Choose file, fast_file or mooncake" in reply.message
        assert attach("fast_file").success
        tiers.ask(text(500))
        assert any(".mamba" in path.name for path in contents(tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.index_put((torch.tensor(30), torch.tensor(7)), torch.tensor(9.0)),
        lambda weight: weight[[1, 0, *range(2, 64)]],
        lambda weight: weight.roll(32, dims=1),
        lambda weight: weight.roll(16, dims=0),
        lambda weight: weight * torch.tensor([1, -1] * 512),
    ],
    ids=["one weight", "two rows", "columns rolled", "blocks rolled", "signs"],
)
def test_the_digest_sees_each_change_of_value_or_order(change):
    def digest(first):
        model = torch.nn.ParameterList([first, torch.ones(()), torch.ones(9).bfloat16()[1:]])
        return digest_of_weights(model.named_parameters())

    weight = torch.randn(64, 1024)
    assert digest(weight) == digest(weight.clone()) != digest(change(weight))
