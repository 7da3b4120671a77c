"""The checker can fail: it sees each planted fault, and nothing in the same traffic without it."""

import pytest
from hypothesis import Phase, given

from sglang_gdn_cache.core.slots import StateError
from tests.races.device import Device, WrongState
from tests.races.faults import FAULTS, Seen, remove_guards
from tests.races.rig import open_rig
from tests.races.rules import Race, check_order
from tests.races.scenarios import examples, play, scenarios


def faults(wanted=lambda fault: True):
    chosen = {name: fault for name, fault in FAULTS.items() if wanted(fault)}
    return pytest.mark.parametrize("fault", chosen.values(), ids=chosen)


def serve(fault, checked):
    with open_rig(checked=checked, **fault.flags) as rig:
        fault.traffic(rig)
    return rig


@faults()
def test_the_traffic_is_clean_without_the_fault(fault, monkeypatch):
    remove_guards(monkeypatch)
    assert check_order(serve(fault, checked=True).calls) > 0


@faults()
def test_a_forward_finds_the_wrong_hash(fault, monkeypatch):
    remove_guards(monkeypatch)
    fault.plant(monkeypatch)
    rig = serve(fault, checked=False)
    with pytest.raises(WrongState):
        for seed in range(50):
            Device(rig.model.truth).run(rig.calls, seed)


@faults(lambda fault: fault.seen is Seen.BY_GUARD)
def test_the_cache_stops_itself_before_a_wrong_answer(fault, monkeypatch):
    fault.plant(monkeypatch)
    with pytest.raises(StateError):
        serve(fault, checked=False)


@faults(lambda fault: fault.seen is Seen.BY_ORDER)
def test_a_missing_fence_passes_on_a_synchronous_device_but_breaks_the_rule(fault, monkeypatch):
    fault.plant(monkeypatch)
    rig = serve(fault, checked=False)
    Device(rig.model.truth).run_in_order(rig.calls)
    with pytest.raises(Race, match="no fence"):
        check_order(rig.calls)


@pytest.mark.slow
@faults()
def test_random_traffic_finds_the_fault_unaided(fault, monkeypatch):
    remove_guards(monkeypatch)

    @examples(1000, phases=[Phase.generate])
    @given(scenarios())
    def search(scenario):
        with monkeypatch.context() as patch:
            fault.plant(patch)
            rig = play(scenario, checked=False)
        for seed in range(4):
            Device(rig.model.truth).run(rig.calls, seed)

    with pytest.raises(WrongState):
        search()
