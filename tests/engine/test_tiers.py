"""One policy over the device and the host, on SGLang's real tree, pools and controller."""

import random
from unittest import mock

import pytest
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler

from sglang_gdn_cache.core.reporting.reasons import Tier
from sglang_gdn_cache.engine.launch.settings import variable_of
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE
from tests.engine.tiered import UNIFIED, open_tiers
from tests.races.rig import text

both_memories = pytest.mark.parametrize("memory", [{}, UNIFIED], ids=["two pools", "unified"])


@both_memories
def test_a_checkpoint_moves_down_with_its_kv_and_comes_back(memory):
    with open_tiers(**memory) as tiers:
        tiers.ask(text(500))
        assert not tiers.written.total()
        tiers.flood(6)
        assert tiers.tiers()[Tier.HOST]
        restores = tiers.core.stats.restores
        req = tiers.submit(text(490))
        tiers.drain()
        assert req.gdn.report_json() == {
            "kv_matched": 489,
            "restored": 484,
            "reason": "hit",
            "tier": "host",
        }
        assert (req.host_loaded_length, tiers.core.stats.restores) == (484, restores + 1)
        assert tiers.ask(text(490))["tier"] == "device"
        assert +tiers.core.stats.tier_restores == {Tier.HOST: 1, Tier.DEVICE: 1}


def test_the_rig_sees_a_state_that_the_host_has_changed():
    with pytest.raises(AssertionError, match="a wrong state"), open_tiers() as tiers:
        tiers.ask(text(500))
        tiers.flood(6)
        tiers.cache.host._states.temporal_buffer.add_(1)
        tiers.ask(text(490))


def test_the_tiers_add_up():
    """Neither holds all eleven prompts."""
    with open_tiers() as tiers:
        tiers.flood(10)
        assert [tiers.ask(text(490, 1000 + each))["restored"] for each in range(10)] == [484] * 10


def test_a_checkpoint_that_was_loaded_is_not_written_again():
    with open_tiers(hicache_ratio=8) as tiers:
        for _ in range(5):
            tiers.flood(6)
        assert tiers.core.stats.tier_restores[Tier.HOST] > 12 and tiers.written[KV] <= 6 * 500


def test_a_prompt_that_was_sent_twice_still_moves_down():
    with open_tiers(page_size=16) as tiers:
        tiers.flood(1)
        tiers.flood(7)
        assert tiers.ask(text(500, 1000))["tier"] == "host"


def test_a_miss_names_the_tier_that_lost_the_checkpoint():
    with open_tiers("lru") as tiers:
        tiers.ask(text(500))
        tiers.flood(20)
        report = tiers.ask(text(490))
        assert (report["reason"], report["lost_in"]) == ("evicted", "host")
        assert tiers.core.stats.tier_evictions[Tier.HOST]


def test_a_load_that_is_refused_is_a_miss_that_says_so():
    with open_tiers() as tiers:
        tiers.ask(text(500))
        tiers.flood(6)
        with mock.patch.object(tiers.cache.cache_controller, "load", return_value=None):
            report = tiers.ask(text(490))
        assert (report["restored"], report["reason"], report["lost_in"]) == (
            0,
            "not_loaded",
            "host",
        )


def test_nothing_is_written_of_a_checkpoint_that_will_not_return():
    with open_tiers() as tiers, mock.patch.object(tiers.core.policy, "chance", return_value=0.01):
        tiers.flood(12)
        assert (tiers.written.total(), tiers.tiers()[Tier.HOST]) == (0, 0)


@pytest.mark.slow
def test_the_host_keeps_the_kind_of_prompt_that_returns():
    """Short prompts come back after 40 requests. With those between, they outgrow both tiers."""

    def hits(eviction):
        with open_tiers(eviction, hicache_ratio=3, max_mamba_cache_size=16) as tiers:
            tiers.check, found = lambda: None, 0
            for tick in range(400):
                if tick % 4:
                    tiers.ask(text(1100, tick))
                elif tick % 8:
                    found += tiers.ask(text(310, tick - 44))["restored"] > 0
                else:
                    tiers.ask(text(300, tick))
            return found

    assert hits("lru") == 0
    assert hits("learned") > 20


def test_a_protected_context_outlasts_newer_ones_on_both_tiers():
    with open_tiers("lru") as tiers:
        first = tiers.submit(text(500))
        tiers.drain()
        tiers.core.policy.protects = lambda owner: owner is first.gdn.context
        tiers.core.policy.rations = lambda: True
        tiers.flood(20)
        assert tiers.ask(text(510))["restored"] == 500


@pytest.mark.parametrize("ratio", [1, 7])
def test_unified_memory_divides_the_host_by_our_ratio(ratio, monkeypatch):
    split = hybrid_pool_assembler._split_hicache_size
    monkeypatch.setattr(
        hybrid_pool_assembler, "_split_hicache_size", lambda size, pools: split(size / 1000, pools)
    )
    monkeypatch.setenv(variable_of("host_kv_ratio"), str(ratio))
    with open_tiers(hicache_size=1, **UNIFIED) as tiers:
        host = tiers.cache.host
        assert host.tokens / (host.slots * host.state_tokens) == pytest.approx(ratio, rel=0.05)


def test_a_flush_empties_both_tiers():
    with open_tiers() as tiers:
        tiers.flood(8)
        tiers.flush()
        assert not tiers.tiers()
        assert tiers.ask(text(490, 1000))["reason"] == "new_prompt"


@pytest.mark.parametrize(
    "flags",
    [
        {},
        UNIFIED,
        {"page_size": 16, "hicache_write_policy": "write_back", "eviction": "greedy-dual"},
        {"hicache_ratio": 0.3, "max_mamba_cache_size": 4, "chunked_prefill_size": 128},
        {"folder": True, "page_size": 16, "hicache_ratio": 1},
    ],
    ids=["two pools", "unified", "pages", "tiny", "storage"],
)
def test_forks_aborts_and_evictions_keep_the_books_and_the_states(flags, tmp_path, seed=0):
    rng, histories = random.Random(seed), [text(300, each) for each in range(5)]
    with open_tiers(**flags | ({"folder": tmp_path} if "folder" in flags else {})) as tiers:
        for turn in range(120):
            stem = rng.choice(histories[-14:])
            kept = rng.choice([len(stem), len(stem), rng.randrange(len(stem))]) % 900
            prompt, reply = stem[:kept] + text(rng.randint(1, 250), 50 + turn), rng.randint(1, 8)
            req = tiers.submit(prompt, reply)
            histories.append(prompt + [1] * reply)
            for _ in range(rng.randint(0, 6)):
                tiers.step()
            if rng.random() < 0.1:
                tiers.send(AbortReq(rid=req.rid))
        tiers.drain()
        stats = tiers.core.stats
        assert stats.tier_restores[Tier.HOST] and tiers.written[STATE]


@pytest.mark.parametrize("seed", [0, 1, 5, 12, 16])
def test_what_storage_holds_on_a_small_host_does_not_stop_the_scheduler(seed, tmp_path):
    """A device leaf with no room on the host must leave, though a fetch holds a node below it."""
    flags = {"folder": True, "page_size": 16, "hicache_ratio": 0.6}
    test_forks_aborts_and_evictions_keep_the_books_and_the_states(flags, tmp_path, seed)
