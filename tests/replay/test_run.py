import pytest
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS, UNIFIED
from sglang_gdn_cache.replay.simulation import run
from sglang_gdn_cache.replay.simulation.server import StockServer
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.trace import Request

SETUP = Setup(Geometry(state_bytes=3000, token_bytes=1), chunk_tokens=2048)
TIGHT, AMPLE = 150_000, 5_000_000
OURS = ["gdn", "gdn_greedy_dual", "gdn_lru"]


def replay(trace, name, memory=AMPLE, **options):
    return run.replay(trace, SETUP, memory, CONTESTANTS[name], **options)


@pytest.fixture(scope="module")
def chat(chat_file):
    return read_trace(chat_file)


@pytest.fixture
def caches(monkeypatch):
    built, build = [], run._build_cache
    monkeypatch.setattr(run, "_build_cache", lambda *a: built.append(build(*a)) or built[-1])
    return built


@pytest.mark.parametrize(
    ("first", "second", "stock", "ours"),
    [
        (Request(0, 1000, 300), Request(60, 1500, 1, 0, 1300), 1280, 1299),
        (Request(0, 1000, 300), Request(60, 1000, 1, 0, 1000), 0, 984),
        (Request(0, 2010, 1500), Request(1, 2010, 1, 0, 2000), 0, 1994),
        (Request(0, 8200, 1), Request(60, 5200, 1, 0, 5000), 0, 4096),
    ],
    ids=["next turn", "regenerate", "sibling of a decoding request", "fork"],
)
def test_hits_are_those_of_live_servers(first, second, stock, ours):
    assert replay([first, second], "stock").cached == [0, stock]
    assert replay([first, second], "gdn").cached == [0, ours]
    assert not settings.enabled()


def test_a_reply_is_cached_only_once_its_request_has_ended():
    early, late = (Request(seconds, 1500, 1, 0, 1300) for seconds in (4, 5))
    assert replay([Request(0, 1000, 300), early], "gdn").cached[1] == 984
    assert replay([Request(0, 1000, 300), late], "gdn").cached[1] == 1299


def test_a_running_request_takes_memory_from_the_cache():
    def hit(other_prompt):
        trace = [
            Request(0, 20_000, 1),
            Request(1, other_prompt, 9),
            Request(9, 21_000, 1, 0, 20_000),
        ]
        return replay(trace, "gdn_unified", 50_000).cached[2]

    assert hit(1000) > 19_900
    assert hit(35_000) < 10_000


@pytest.mark.parametrize("name", ["stock", "stock_tuned", "gdn"])
def test_a_request_that_the_memory_cannot_hold_is_refused_and_the_rest_go_on(name):
    trace = [Request(0, 90_000, 1), Request(1, 1000, 1), Request(2, 1100, 1, 1, 1000)]
    refused, first, second = replay(trace, name, 60_000).cached
    assert (refused, first) == (None, 0)
    assert second >= 960


@pytest.mark.parametrize("name", ["stock", "stock_tuned", "gdn_unified"])
def test_replies_that_outgrow_the_memory_are_retracted_and_finish(name, monkeypatch):
    releases, release = [], StockServer.release

    def noting(self, req, *, checkpoint):
        releases.append(checkpoint)
        release(self, req, checkpoint=checkpoint)

    monkeypatch.setattr(StockServer, "release", noting)
    assert replay([Request(0, 100, 28_000)] * 3, name, 80_000).cached == [0, 0, 0]
    assert releases.count(True) == 3
    assert False in releases


def test_memory_too_small_for_one_request_is_refused():
    with pytest.raises(ReplayError, match="larger --memory"):
        replay([Request(0, 10, 1)], "stock", 5000)


def test_counting_bytes_hits_as_much_as_sglangs_unified_memory(chat):
    tuned = CONTESTANTS["stock_tuned"].plus(hybrid_cache_checkpoints_level=None)
    counted, real = (run.replay(chat, SETUP, TIGHT, tuned, arena=a).total for a in (False, True))
    assert counted == pytest.approx(real, rel=0.01)
    assert counted < 0.9 * sum(request.reusable for request in chat)


def test_the_policy_prices_a_state_by_its_bytes_in_sglangs_unified_memory(chat, caches):
    replay(chat[:30], "gdn_unified", TIGHT // 2, arena=True)
    assert caches[0].slots.state_tokens == pytest.approx(3000, rel=0.01)
    assert caches[0].manager.stats.evictions > 0


def test_replaying_several_chunks_as_one_changes_no_hit(chat, monkeypatch):
    merged = replay(chat, "stock", 2 * TIGHT).cached
    monkeypatch.setattr(StockServer, "_chunk_tokens", lambda self: SETUP.chunk_tokens)
    assert replay(chat, "stock", 2 * TIGHT).cached == merged


@pytest.mark.parametrize("memory", [UNIFIED, {"mamba_full_memory_ratio": 0.9}])
@pytest.mark.parametrize("name", OURS)
def test_under_pressure_the_policy_mirrors_the_tree_and_no_kv_is_orphaned(
    name, memory, chat, caches, monkeypatch
):
    walks, walk = [], UnifiedRadixCache._evict_components
    monkeypatch.setattr(
        UnifiedRadixCache, "_evict_components", lambda *a, **k: walks.append(walk(*a, **k))
    )
    outcome = run.replay(chat, SETUP, TIGHT, CONTESTANTS[name].plus(**memory))
    (cache,) = caches
    assert all(c <= request.reusable for c, request in zip(outcome.cached, chat, strict=True))
    assert len(walks) < cache.manager.stats.evictions / 10
    cache.sanity_check()
    victims = cache.manager.victims
    checkpoints = victims.policy.checkpoints
    assert len(checkpoints) == cache.mamba_evictable_size() > 0
    needed = {}
    for key, checkpoint in checkpoints.items():
        *above, node = path = cache.tree_core.collect_path_info([key])[0]
        parents = [checkpoints[n.node_id] for n in above if n.node_id in checkpoints]
        assert (checkpoint.depth, checkpoint.parent) == (node.path_end, [None, *parents][-1])
        needed |= {n.node_id: n.full_value_len for n in path}
        assert all(cache.tree.children(n.node_id) == n.num_children for n in path)
    victims.evict(lambda: (bool(victims.stateless), False))
    assert cache.token_to_kv_pool_allocator.used == sum(needed.values())
