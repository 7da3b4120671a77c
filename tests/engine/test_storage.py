"""Checkpoints in files: across restarts, and past damage, other weights and a full disk."""

import errno
import os
from unittest import mock

import pytest
import torch

from sglang_gdn_cache.core.reasons import Tier
from sglang_gdn_cache.engine.scheduler.tiers import files
from sglang_gdn_cache.engine.scheduler.tiers.identity import digest_of_weights
from tests.engine.tiered import UNIFIED, open_tiers
from tests.races.rig import text

PAGES = {"page_size": 16}


@pytest.fixture
def folder(tmp_path):
    """With the checkpoints of one prompt, of which that at 480 serves its first 490 tokens."""
    with open_tiers(folder=tmp_path, **PAGES) as tiers:
        tiers.ask(text(500))
    return tmp_path


def outcome(tiers):
    report = tiers.ask(text(490))
    return report["restored"], report["reason"], report.get("tier") or report.get("lost_in")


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


def test_a_fetched_state_serves_kv_that_is_on_the_device(folder):
    with open_tiers(folder=folder, hicache_write_policy="write_back", **PAGES) as tiers:
        with mock.patch.object(tiers.cache.storage, "open", return_value=False):
            tiers.ask(text(900))
        assert outcome(tiers) == (480, "hit", "storage")


@pytest.mark.parametrize("other", [{"weight": 2.0}, {"mamba_ssm_dtype": "bfloat16"}], ids=str)
def test_another_models_state_is_a_miss_and_stays_for_its_owner(folder, other):
    with open_tiers(folder=folder, **PAGES, **other) as tiers:
        assert outcome(tiers) == (0, "storage_mismatch", "storage")
    with open_tiers(folder=folder, **PAGES) as tiers:
        assert outcome(tiers) == (480, "hit", "storage")


def test_without_the_identity_that_state_would_be_used(tmp_path):
    with pytest.raises(AssertionError, match="a wrong state"):
        for weight in 1.0, 2.0:
            with open_tiers(folder=tmp_path, weight=weight, **PAGES) as tiers:
                tiers.cache.storage.compute_identity = lambda: "0" * 32
                tiers.ask(text(500))


def test_new_weights_neither_read_the_old_files_nor_write_as_the_old_weights(folder):
    with open_tiers(folder=folder, **PAGES) as tiers:
        tiers.ask(text(300, seed=1))
        before = set(folder.iterdir())
        tiers.model.weight.fill_(2.0)
        tiers.scheduler.record_weight_version_change(None)
        assert outcome(tiers)[0] == 0
        assert set(folder.iterdir()) == before
        tiers.flush()
        assert outcome(tiers) == (0, "storage_mismatch", "storage")
        assert set(folder.iterdir()) > before


def cut(data):
    return data[: len(data) // 2]


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def of_a_later_format(data):
    return data[:8] + bytes([files.FORMAT + 1]) + data[9:]


@pytest.mark.parametrize(
    ("damage", "is_state"), [(cut, True), (cut, False), (flipped, True), (of_a_later_format, True)]
)
def test_a_damaged_file_is_a_miss_and_is_written_anew(folder, damage, is_state):
    pages = [path for path in folder.iterdir() if not path.name.startswith("sign")]
    damaged = [path for path in pages if (".mamba" in path.name) == is_state]
    for path in damaged:
        path.write_bytes(damage(path.read_bytes()))
    with open_tiers(folder=folder, **PAGES) as tiers:
        assert tiers.ask(text(496))["reason"] == "storage_damaged"
        tiers.flush()
        assert outcome(tiers) == (480, "hit", "storage")


def test_a_full_disk_stops_nothing(tmp_path):
    full = mock.patch.object(os, "replace", side_effect=OSError(errno.ENOSPC, "No space left"))
    with open_tiers(folder=tmp_path, **PAGES) as tiers:
        with full:
            tiers.ask(text(500))
            tiers.flood(5)
            assert outcome(tiers) == (480, "hit", "host")
        assert list(tmp_path.iterdir()) == []
        tiers.ask(text(500, seed=1))
        tiers.flush()
        assert tiers.ask(text(490, seed=1))["tier"] == "storage"


def test_the_digest_sees_one_changed_weight_and_two_swapped_rows():
    weights = [torch.randn(64, 1030), torch.randn(()), torch.randn(9).bfloat16()[1:]]
    digests = [digest_of_weights(weights)]
    weights[0][30, 7] += 1e-3
    digests.append(digest_of_weights(weights))
    weights[0][[3, 40]] = weights[0][[40, 3]]
    digests.append(digest_of_weights(weights))
    assert len(set(digests)) == 3 and digest_of_weights(weights) == digests[-1]
