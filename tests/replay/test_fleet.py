from dataclasses import replace

import pytest

from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS, Router
from sglang_gdn_cache.replay.simulation import run
from sglang_gdn_cache.replay.traces.trace import Request

SETUP = Setup(Geometry(state_bytes=3000, token_bytes=1), chunk_tokens=8192, replicas=2)
each_tier = pytest.mark.parametrize("host", [0, 1_000_000], ids=["device", "host"])


def served(trace, router, name="gdn", memory=1_000_000, **setup):
    contestant = replace(CONTESTANTS[name], router=router)
    outcome = run.replay(trace, replace(SETUP, **setup), memory, contestant)
    return [(sent.replica, sent.cached) for sent in outcome.served]


@pytest.mark.parametrize("name", ["gdn", "stock"])
def test_round_robin_loses_a_next_turn_that_routing_by_kv_keeps(name):
    trace = [Request(0, 1000, 300), Request(60, 1500, 1, 0, 1300)]
    assert served(trace, Router.ROUND_ROBIN, name)[1] == (1, 0)
    replica, cached = served(trace, Router.KV, name)[1]
    assert replica == 0 and cached >= 1280


@each_tier
def test_routing_by_checkpoints_passes_over_kv_that_has_no_state(host):
    """The second replica has a checkpoint within the last prompt; the first has more of its KV."""
    trace = [Request(0, 5000, 1), Request(0, 2000, 1, 0, 2000), Request(60, 4100, 1, 0, 4000)]
    assert served(trace, Router.KV, host_memory=host)[2] == (0, 0)
    assert served(trace, Router.CHECKPOINTS, host_memory=host)[2] == (1, 2000)


@pytest.mark.parametrize("router", [Router.KV, Router.CHECKPOINTS])
def test_a_router_sees_what_has_moved_to_the_host(router):
    others = [Request(seconds, 9000, 1) for seconds in range(1, 12)]
    trace = [Request(0, 9000, 1), *others, Request(20, 9500, 1, 0, 9000)]
    trace.insert(-1, Request(15, 100, 1))
    replica, cached = served(trace, router, memory=40_000, host_memory=1_000_000)[-1]
    assert replica == 0 and cached > 8900


def test_a_popular_prefix_spills_to_another_replica():
    trace = [Request(0, 1000, 1), *(Request(9 + n / 100, 1100, 500, 0, 1000) for n in range(30))]
    assert {replica for replica, _ in served(trace, Router.CHECKPOINTS)} == {0, 1}
