"""No step does more as a conversation deepens or the cache fills. Calls are counted, not timed."""

import logging

import pytest

from sglang_gdn_cache.core.slots import Role
from testbed.scheduler_loads import Displaced, LongChats, Setting, Siblings
from tests.races.rig import open_rig, text

LOADS = {
    "inner states dropped": lambda scale: LongChats(turns=12 * scale, slots=64 * scale),
    "leaves evicted": lambda scale: Displaced(turns=40 * scale, slots=128 * scale),
    "bare KV evicted": lambda scale: Displaced(turns=40 * scale, slots=12),
    "a fork among siblings": lambda scale: Siblings(300 * scale),
}


def calls_of_the_longest_step(load):
    logging.disable(logging.WARNING)
    try:
        with load.loaded(Setting(in_calls=True), "ours"):
            (cost,) = load.round().values()
    finally:
        logging.disable(logging.NOTSET)
    return cost.longest_step


@pytest.mark.parametrize("name", LOADS)
def test_the_longest_step_does_not_grow_with_the_cache(name):
    small, large = (calls_of_the_longest_step(LOADS[name](scale)) for scale in (1, 4))
    assert large < 1.3 * small


def shift_to_short_prompts(monkeypatch, fault=lambda slots, pool: None):
    """The compactions that saves start, and the checkpoints that unified memory ends up with."""
    sizes = {"max_total_tokens": 8192, "max_mamba_cache_size": 16, "page_size": 64}
    with open_rig(checked=False, enable_unified_memory=True, **sizes) as rig:
        slots, pools = rig.cache.slots, rig.cache.token_to_kv_pool_allocator
        fault(slots, pools.state_slots)
        take, moves = slots.take, []

        def watched_take():
            frontier, slot = pools.full_attn_allocator.watermark_physical, take()
            moves.append(pools.full_attn_allocator.watermark_physical != frontier)
            return slot

        monkeypatch.setattr(slots, "take", watched_take)
        for seed, length in enumerate([1500] * 8 + [150] * 50):
            rig.submit(text(length, seed), 5, hints=[64])
            # SGLang would compact if it found itself idle.
            rig.run_until(lambda: sum(not req.finished() for req in rig.reqs) < 3)
        return sum(moves), rig.core.ledger.held[Role.CHECKPOINT]


def test_no_save_starts_a_compaction_and_yet_checkpoints_take_the_room_that_kv_leaves(monkeypatch):
    moves, checkpoints = shift_to_short_prompts(monkeypatch)
    assert moves == 0 and checkpoints > 40


def test_a_save_that_compacts_is_caught(monkeypatch):
    def fault(slots, pool):
        slots.has_room = lambda: pool.slots_fit(1)

    assert shift_to_short_prompts(monkeypatch, fault)[0] > 0


def test_checkpoints_that_never_gain_room_are_caught(monkeypatch):
    def fault(slots, pool):
        slots.rebalance = lambda tokens: None

    assert shift_to_short_prompts(monkeypatch, fault)[1] < 25


def test_kv_with_no_state_gives_way_to_checkpoints():
    """It is what requests leave while running ones hold all the memory."""
    sizes = {"max_total_tokens": 8192, "max_mamba_cache_size": 16, "page_size": 64}
    with open_rig(checked=False, enable_unified_memory=True, **sizes) as rig:
        for seed in range(200):
            # The short prompts get no save, and nor do their replies, which stop just past a page.
            rig.submit(text(63 if seed < 160 else 70, seed), 200, stop_after=4)
            rig.run_until(lambda: sum(not req.finished() for req in rig.reqs) < 2)
        assert rig.core.ledger.held[Role.CHECKPOINT] > 20


def test_a_bare_leaf_that_gains_a_state_and_is_evicted_is_forgotten():
    with open_rig({"eviction": "lru"}, page_size=64, max_mamba_cache_size=4) as rig:
        first = rig.ask(text(63), 200, stop_after=4)
        (bare,) = rig.core.victims.stateless
        rig.ask(rig.next_turn(first))
        assert bare in rig.core.catalog.entries
        for seed in range(1, 6):
            rig.ask(text(65, seed), hints=[64])
        assert bare not in rig.core.catalog.entries and bare not in rig.core.victims.stateless
