"""A slot's whole life, from the first admission to its eviction."""

import pytest

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip
from sglang_gdn_cache.core.slots import Role, StateError
from sglang_gdn_cache.core.steps import Steps
from tests.core.world import World, text


def test_a_finished_request_leaves_its_own_slot_and_the_next_turn_restores_it():
    world = World()
    history, _ = world.ask(text(10), new_tokens=6)
    [slot] = world.held.values()
    assert (world.depths(), slot) == ([15], world.plans[0].fills[0].live)
    _, report = world.ask(history + text(3))
    assert (report.restored, report.reason) == (15, Reason.HIT)
    assert world.plans[-1].fills[0].source == slot


def test_a_hit_is_locked_from_admission_until_its_restore_is_processed():
    world = World()
    history, _ = world.ask(text(10))
    request, _ = world.admit([*history, 1, 2])
    assert list(+world.locks) == list(world.held)
    world.prefill(request, 12)
    assert not +world.locks


def test_a_chunks_end_is_promoted_and_restored_behind_the_step_that_wrote_it():
    world = World(chunk_tokens=100)
    request, _ = world.admit(text(210))
    world.prefill(request, 100)
    world.prefill(request, 210)
    first, second = world.plans
    assert (second.fills[0].source, second.source_writer) == (first.fills[0].live, first.step)
    assert world.depths()[0] == 100


def test_a_full_pool_evicts_and_the_loser_is_told_why():
    world = World(slots=2)
    first, _ = world.ask(text(12, seed=1))
    world.ask(text(12, seed=2))
    world.ask(text(12, seed=3))
    assert (world.core.stats.evictions, world.depths()) == (1, [12, 12])
    assert world.ask([*first, 1])[1].reason is Reason.EVICTED


def test_a_request_that_leaves_gives_back_every_slot():
    world = World(slots=4)
    request, _ = world.admit(text(10), new_tokens=9)
    world.prefill(request, 10)
    world.leave(request)
    assert (len(world.free), +world.core.ledger.held) == (4, {})


def test_a_save_without_a_slot_is_skipped():
    world = World(slots=1)
    world.ask(text(200))
    assert (world.core.stats.skips, world.depths()) == ({Skip.NO_SLOT: 1}, [200])


def test_a_forward_from_another_depth_than_the_states_is_refused():
    world = World()
    request, _ = world.admit(text(30))
    request.launched_to = 5
    with pytest.raises(StateError, match="from depth 5"):
        world.prefill(request, 30)


def test_a_flush_keeps_the_counts_and_the_order_of_steps():
    world = World()
    world.ask(text(10))
    world.core.flush()
    assert world.core.ledger.held[Role.CHECKPOINT] == len(world.core.catalog.entries) == 0
    assert (world.core.stats.saves.total(), world.core.steps.count) == (1, 1)


@pytest.mark.parametrize("new_tokens", [5, 200])
def test_a_row_that_only_continues_is_visited_once(new_tokens, monkeypatch):
    visits, visit = [], Steps._decode_row
    monkeypatch.setattr(Steps, "_decode_row", lambda *args: visits.append(1) or visit(*args))
    World().ask(text(10), new_tokens)
    assert len(visits) == 1


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_cheap_save_in_mid_reply_takes_passing_room_only_in_an_emptied_memory(is_updated):
    world = World(slots=4, eviction="learned", reply_interval=16)
    world.shares_memory = True
    for seed in range(6):
        world.ask(text(3000, seed))
    world.core.evict(lambda: (False, len(world.free) < 3))
    if is_updated:
        world.core.weights_changed([])
    world.ask(text(14), new_tokens=6)
    assert world.core.stats.saves["decode"] == is_updated


@pytest.mark.parametrize(("hints", "first"), [((), 199), ((200,), 200)])
def test_a_hint_at_a_parts_start_replaces_the_guess_there(hints, first):
    world = World()
    world.ask(text(400), boundaries=Boundaries(parts=(199,)), hints=hints)
    assert world.depths() == [first, 384, 400]
