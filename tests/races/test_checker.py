"""The simulated device and the ordering rule, on calls written by hand."""

import pytest

from tests.races.calls import Copy, Forward, HostWait, LookUp, Record, Row, Wait, WriteTable
from tests.races.device import Device, WrongState, states_of
from tests.races.rules import Race, check_order

TRUTH = {"a": states_of([7, 8, 9], None)}
CELL = ("live", 1)


def launch(event, slot, start):
    rows = [Row("a", CELL, slot, start, start + 1)]
    return [
        Record("schedule", event),
        Wait("forward", event),
        LookUp("forward", rows),
        Record("forward", event + 1),
        Forward("forward", rows),
        Record("forward", event + 2),
    ]


def promotion(between):
    """One step in slot 1, then the next in a copy of it."""
    return [
        WriteTable("schedule", {CELL: 1}),
        Copy("schedule", [-1], [1]),
        *launch(10, slot=1, start=0),
        *between,
        WriteTable("schedule", {CELL: 2}),
        Copy("schedule", [1], [2]),
        *launch(20, slot=2, start=1),
    ]


@pytest.mark.parametrize("fence", [Wait("schedule", 12), HostWait(12)])
def test_a_wait_for_the_forward_orders_the_copy(fence):
    calls = promotion([fence])
    assert check_order(calls)
    for seed in range(50):
        device = Device(TRUTH)
        device.run(calls, seed)
        assert [device.states[1], device.states[2]] == TRUTH["a"][1:3]


@pytest.mark.parametrize(
    ("between", "place"), [([], "'live', 1"), ([Wait("schedule", 11)], "slot 1")]
)
def test_a_weaker_wait_leaves_a_race(between, place):
    calls = promotion(between)
    with pytest.raises(Race, match=f"{place}.? with no fence"):
        check_order(calls)
    with pytest.raises(WrongState):
        for seed in range(50):
            Device(TRUTH).run(calls, seed)


def test_equal_tokens_have_other_states_under_another_salt():
    assert not set(states_of([1, 2], "one")[1:]) & set(states_of([1, 2], "another"))
