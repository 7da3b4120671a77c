import random

import pytest

from sglang_gdn_cache.engine.launch.split import Split, choose, tokens_per_slot


@pytest.mark.parametrize("speculates", [False, True])
def test_no_split_runs_fewer_requests_than_stock_or_has_less_kv(speculates):
    rng = random.Random(0)
    for _ in range(2000):
        slots, asked = rng.randint(5, 5000), rng.choice([None, rng.randint(1, 1000)])
        stock = Split(slots, min(asked or slots, slots // rng.randint(3, 5)))
        ours = choose(stock, slots * rng.uniform(1, 3), 10 ** rng.uniform(-1, 2), asked, speculates)
        assert stock.running <= ours.running <= min(asked or slots, ours.slots)
        assert stock.running < ours.slots <= stock.slots


def test_qwen3_next_on_80_gb_with_a_host_keeps_a_sixth_for_states():
    assert choose(Split(489, 97), 545.4, 16384 / 3144, None, False) == Split(166, 97)


def test_a_short_context_gets_more_slots():
    assert [tokens_per_slot(each, False) for each in (4096, 65536, 262144)] == [1024, 16384, 20480]


def test_a_small_pool_keeps_room_for_checkpoints_beside_its_requests():
    assert choose(Split(29, 5), 34.7, 20480 / 3144, None, False) == Split(24, 12)
