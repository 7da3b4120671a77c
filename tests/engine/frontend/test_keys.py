import contextlib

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
