"""Checkpoints in a real Mooncake store, under SGLang's scheduler with no model."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from sglang.srt.managers import io_struct
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from sglang_gdn_cache.engine.scheduler.tiers import mooncake, storage
from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity
from sglang_gdn_cache.harness.server import _free_port
from tests.engine.test_storage import HIT, PAGES, cut, flipped, outcome
from tests.engine.tiered import UNIFIED, open_tiers
from tests.mooncake_cluster import HOST, open_cluster, running
from tests.races.rig import text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def started():
    with open_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    started.store.remove_all(force=True)
    return started


def serve(cluster, config=None, **flags):
    return open_tiers(
        hicache_storage_backend="mooncake",
        hicache_storage_backend_extra_config=cluster.config(**config or {}),
        hicache_storage_prefetch_policy="wait_complete",
        **PAGES | flags,
    )


def store(tiers):
    tiers.ask(text(500))
    tiers.flush()


@pytest.mark.parametrize(
    "flags",
    [{}, UNIFIED, {"config": {"enable_group_semantics": True, "extra_backend_tag": "a-b_c"}}],
    ids=["two pools", "unified", "groups"],
)
def test_a_conversation_hits_on_another_server(cluster, flags, monkeypatch):
    monkeypatch.setattr(mooncake, "_AT_ONCE", 7)  # So that a transfer takes several batches.
    with serve(cluster, **flags) as tiers:
        store(tiers)
    with serve(cluster, **flags) as tiers:
        assert outcome(tiers) == HIT
        assert tiers.ask(text(490), cache_salt="another")["restored"] == 0


def test_a_standalone_client_carries_the_checksums_too(cluster, monkeypatch):
    # SGLang registers K and V apart, and this client takes only a whole allocation.
    monkeypatch.setattr(MHATokenToKVPoolHost, "get_hybrid_pool_buffer", lambda p: [p.kv_buffer])
    port = _free_port()
    flags = f"--host={HOST}", f"--port={port}", f"--master_server_address={cluster.master}"
    flags += "--metadata_server=P2PHANDSHAKE", "--protocol=tcp", "--global_segment_size=0"
    config = {"standalone_storage": True, "client_server_address": f"{HOST}:{port}"}
    with running("mooncake_client", port, *flags), serve(cluster, config) as tiers:
        store(tiers)
        assert outcome(tiers) == HIT
        tiers.flush()
        cluster.alter("_temporal", reversed_state)
        assert outcome(tiers)[1] == "storage_damaged"


def test_new_weights_have_objects_of_their_own(cluster):
    with serve(cluster) as tiers:
        store(tiers)
        tiers.update(2.0)
        assert outcome(tiers)[0] == 0
        tiers.update(1.0)
        assert outcome(tiers) == HIT


def test_objects_without_an_identity_are_never_matched_and_stay(cluster):
    stock = mooncake.MooncakeStore
    with (
        mock.patch.dict(storage._BACKENDS, mooncake=stock),
        mock.patch.object(storage, "MooncakeObjects", stock),
        serve(cluster) as tiers,
    ):
        tiers.cache.cache_controller.storage_backend.damaged = []
        store(tiers)
    old = {key: cluster.store.get(key) for key in cluster.list_keys()}
    with serve(cluster) as tiers:
        assert outcome(tiers) == (0, "new_prompt", None)
    assert old and {key: cluster.store.get(key) for key in old} == old


def test_it_can_be_attached_to_a_running_server(cluster):
    with open_tiers(hicache_storage_prefetch_policy="wait_complete", **PAGES) as tiers:
        request = io_struct.AttachHiCacheStorageReqInput(
            hicache_storage_backend="mooncake",
            hicache_storage_backend_extra_config_json=cluster.config(),
        )
        assert tiers.scheduler.attach_hicache_storage_wrapped(request).success
        store(tiers)
        assert outcome(tiers) == HIT


def reversed_state(data):
    return data[3::-1] + data[4:]


def longer(data):
    return data + b"more"


def without_a_checksum(data):
    return data[:-16]


def of_a_later_format(data):
    return data[:-8] + bytes([data[-8] + 1]) + data[-7:]


@pytest.mark.parametrize(
    ("ending", "damage"),
    [
        ("_temporal", reversed_state),
        ("_temporal", without_a_checksum),
        ("_temporal", of_a_later_format),
        ("_conv_0", longer),
        ("_k", flipped),
        ("_v", cut),
    ],
)
def test_a_damaged_object_is_a_miss_and_is_written_anew(cluster, ending, damage):
    with serve(cluster) as tiers:
        store(tiers)
        cluster.alter(ending, damage)
        assert tiers.ask(text(496))["reason"] == "storage_damaged"
        tiers.flush()
        assert outcome(tiers) == HIT


def test_a_sound_object_under_another_key_is_a_miss(cluster):
    with serve(cluster) as tiers:
        tiers.ask(text(300, seed=1))
        other = cluster.store.get(cluster.list_keys("_temporal")[0])
        store(tiers)
        cluster.alter("_temporal", lambda _: other)
        assert outcome(tiers) == (0, "storage_damaged", "storage")


def test_an_eviction_or_a_failed_transfer_is_no_damage(cluster):
    with serve(cluster) as tiers:
        store(tiers)
        backend = tiers.cache.cache_controller.storage_backend
        for error in -704, -800:
            failing = mock.Mock(wraps=backend.store)
            failing.batch_get_into_multi_buffers = lambda keys, *_, e=error: [e] * len(keys)
            with mock.patch.object(backend, "store", failing):
                assert outcome(tiers) == (0, "not_loaded", "storage")
            failing.remove.assert_not_called()
            tiers.flush()


def test_of_two_writers_of_a_key_one_wins_whole(cluster):
    with serve(cluster) as tiers:
        first = tiers.cache.cache_controller.storage_backend
        backends = first, mooncake.MooncakeObjects(first.storage_config, first.mem_pool_host)
        keys, size = [f"race{each}" for each in range(200)], 1 << 16
        data = torch.frombuffer(bytearray(os.urandom(3 * size)), dtype=torch.uint8).view(3, -1)
        for backend in backends:
            backend.register_buffer(data)

        def write(backend, row):
            return [backend.set(key, None, row.data_ptr(), size) for key in keys]

        with ThreadPoolExecutor() as pool:
            list(pool.map(write, backends, data))
        for key in keys:
            assert first.get(key, data[2].data_ptr(), size)
            assert data[2].equal(data[0]) or data[2].equal(data[1])


def test_the_checksum_covers_each_buffer_of_an_object(cluster):
    """Some pools keep a page's scales apart from its KV."""
    with serve(cluster) as tiers:
        backend, data = tiers.cache.cache_controller.storage_backend, torch.arange(4)
        backend.register_buffer(data)
        at = [each.data_ptr() for each in data]
        assert backend.set("parts", None, [at[1], at[0]], [8, 8])
        assert backend.get("parts", at[2:], [8, 8]) and data.tolist() == [0, 1, 1, 0]
        cluster.alter("parts", lambda stored: stored[:8] + b"altered!" + stored[16:])
        assert not backend.get("parts", at[2:], [8, 8])


def test_without_the_identity_an_old_state_would_be_used(cluster, monkeypatch):
    monkeypatch.setattr(Identity, "compute", lambda _: "0" * 32)
    with pytest.raises(AssertionError, match="a wrong state"):
        test_new_weights_have_objects_of_their_own(cluster)


def test_without_the_checksum_an_altered_state_would_be_used(cluster, monkeypatch):
    monkeypatch.setattr(mooncake, "header_of", lambda *_: bytes(16))
    with pytest.raises(AssertionError, match="a wrong state"):
        test_a_damaged_object_is_a_miss_and_is_written_anew(cluster, "_temporal", reversed_state)
