import contextlib
from types import SimpleNamespace

from sglang.srt.managers.io_struct import GenerateReqInput

from sglang_gdn_cache.engine.frontend.exchange import Api
from sglang_gdn_cache.engine.frontend.generation import _apply_key
from sglang_gdn_cache.engine.frontend.keys import Affinity, separated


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


def test_a_key_names_no_rank_for_a_request_that_a_router_has_given_a_room():
    exchange = SimpleNamespace(api=Api.CHAT, body={"prompt_cache_key": "k"})
    for room in None, 7:
        request = GenerateReqInput(text="a", bootstrap_room=room)
        with contextlib.ExitStack() as running:
            _apply_key(exchange, request, 2, running)
        assert (request.routed_dp_rank is None) == (room is not None)
