import contextlib
from types import SimpleNamespace

import pytest
from sglang.srt.managers.io_struct import GenerateReqInput

from sglang_gdn_cache.engine.frontend.adjustments import Adjustments
from sglang_gdn_cache.engine.frontend.exchange import Api
from sglang_gdn_cache.engine.frontend.keys import Affinity, separated
from sglang_gdn_cache.engine.hooks.generation import _apply_key
from sglang_gdn_cache.engine.launch import settings


def test_a_key_divides_each_extra_key_and_joins_none():
    pairs = [(None, "a"), (None, "b"), ("a", "b"), ("b", "a"), ("ab", ""), (None, "ab")]
    assert len({separated(*pair) for pair in pairs}) == len(pairs)
    assert separated(["a", ""], "b") == [separated("a", "b"), separated(None, "b")]


def test_a_key_keeps_its_rank_until_that_rank_is_much_the_busiest():
    affinity = Affinity()
    with contextlib.ExitStack() as running:
        ranks = [running.enter_context(affinity.rank_for("k", 4)) for _ in range(10)]
    assert ranks == [ranks[0]] * 8 + [None] * 2
    with affinity.rank_for("k", 4) as rank:
        assert rank == ranks[0] is not None


def test_keys_spread_over_the_ranks():
    affinity, ranks = Affinity(), set()
    for key in range(50):
        with affinity.rank_for(f"user-{key}", 4) as rank:
            ranks.add(rank)
    assert ranks == {0, 1, 2, 3}


def keyed(key, ranks=1, **fields):
    exchange = SimpleNamespace(api=Api.CHAT, body={"prompt_cache_key": key})
    exchange.adjusted, request = Adjustments({}), GenerateReqInput(text="a", **fields)
    with contextlib.ExitStack() as running:
        _apply_key(exchange, request, ranks, running)
    return request


def test_a_key_names_no_rank_for_a_request_that_a_router_has_given_a_room():
    assert keyed("k", 2).routed_dp_rank is not None
    assert keyed("k", 2, bootstrap_room=7).routed_dp_rank is None


@pytest.fixture
def set_keys(monkeypatch):
    return lambda keys: monkeypatch.setattr(
        settings, "current", lambda: settings.Settings(keys=keys)
    )


def test_a_shared_key_leaves_the_namespace_alone(set_keys):
    set_keys("shared")
    assert [keyed("k").extra_key, keyed("k", extra_key="a").extra_key] == [None, "a"]


def test_a_separate_key_gives_the_extra_key_by_which_stored_files_are_named(set_keys):
    set_keys("separate")
    assert keyed("k").extra_key == "69b1801e3c6a087630564c3d6ca7c242"
    assert keyed("ключ", extra_key="a").extra_key == "8f022882b85ff729ab0bfdb7d3480fcb"


def test_separate_keys_that_are_no_strings_stay_apart(set_keys):
    set_keys("separate")
    deep = []
    for _ in range(1000):
        deep = [deep]
    keys = [None, 42, 43, 0, False, [], {"user": "a" * 99}, {"user": "a" * 98}, deep]
    assert len({keyed(key).extra_key for key in keys}) == len(keys)
    assert keyed(42).extra_key == keyed("42").extra_key
