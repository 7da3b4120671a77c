"""Each check that a rig makes after an operation fails when its invariant is broken.

tests/races/test_traffic.py runs those checks under random traffic.
"""

from unittest import mock

import pytest
from hypothesis import given
from sglang.srt.managers.scheduler_components.state_check import StateCheckError

from sglang_gdn_cache.core.placement.admission import Admission
from sglang_gdn_cache.core.slots import Role
from testbed.hash_seeds import on_two_ranks
from tests.races.calls import Copy
from tests.races.device import WrongState
from tests.races.rig import open_rig, text
from tests.races.scenarios import eventful, examples, play, scenarios


def first_checkpoint(rig):
    return next(iter(rig.core.catalog.entries.values()))


def leak_a_slot(rig):
    rig.scheduler.token_to_kv_pool_allocator.state_slots.alloc(1)


def free_a_checkpoint_behind_the_trees_back(rig):
    index = rig.cache.slots.indices[first_checkpoint(rig).slot.id]
    rig.scheduler.token_to_kv_pool_allocator.state_slots.free(index)


def reserve_for_nobody(rig):
    rig.core.ledger.adopt(rig.cache.slots.take(), Role.RESERVED)


def pin_for_nobody(rig):
    rig.core.catalog.pin(first_checkpoint(rig).slot)


def lock_a_state_with_no_pin(rig):
    rig.cache.lock(first_checkpoint(rig).node)


@pytest.mark.parametrize(
    "damage",
    [
        leak_a_slot,
        free_a_checkpoint_behind_the_trees_back,
        reserve_for_nobody,
        pin_for_nobody,
        lock_a_state_with_no_pin,
    ],
)
def test_wrong_books_are_seen_at_once(damage):
    with pytest.raises(AssertionError), open_rig() as rig:
        rig.ask(text(20))
        damage(rig)
        rig.check()
        pytest.fail("the damage went unseen")


def test_a_written_checkpoint_is_seen_at_once():
    with pytest.raises(WrongState, match="depth 20"), open_rig() as rig:
        rig.ask(text(20))
        rig.calls.append(Copy("schedule", [-1], list(rig.checkpoints())))
        rig.check()


def test_sglangs_idle_check_is_on():
    with pytest.raises(StateCheckError, match="leak"), open_rig(checked=False) as rig:
        leak_a_slot(rig)


def decisions(drawn):
    """The device calls of each scenario, and of one in which a hash decides who waits."""

    def waits(self, request, restored):
        return (
            hash(request.name) % 2 and request.name not in waited and not waited.add(request.name)
        )

    waited, sound = set(), [play(scenario, checked=False).calls for scenario in drawn]
    with mock.patch.object(Admission, "wait", waits), open_rig(checked=False) as rig:
        for seed in range(6):
            rig.submit(text(20, seed))
    return sound, rig.calls


@pytest.mark.heavy
def test_decisions_depend_on_the_requests_alone():
    """SGLang's own preemption reads the clock, and so is left out."""
    drawn = [eventful(), eventful(speculative=True)]

    @examples(4)
    @given(scenarios().filter(lambda scenario: not scenario.flags["enable_priority_scheduling"]))
    def draw(scenario):
        drawn.append(scenario)

    draw()
    (first, first_faulty), (second, second_faulty) = on_two_ranks(decisions, drawn)
    assert first == second
    assert first_faulty != second_faulty
