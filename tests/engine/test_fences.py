"""Which of the host tier's transfers a restore waits for. tests/races/ covers the forward."""

from types import SimpleNamespace

import pytest

from sglang_gdn_cache.engine.scheduler.fences import TransferFences

WRITE_BACK = SimpleNamespace(finish_event="write-back", node_ids=[5])


@pytest.fixture
def tier():
    engine, waits = SimpleNamespace(host_to_device_stream="loads"), []
    tier = SimpleNamespace(
        cache_controller=SimpleNamespace(l2_transfer_engine=engine),
        ongoing_load_back={7: None},
        waits=waits,
    )
    schedule = SimpleNamespace(wait_stream=waits.append, wait_event=waits.append)
    tier.fences = TransferFences(tier, schedule)
    return tier


def test_a_restore_waits_for_no_transfer_of_other_slots(tier):
    tier.fences.state_freed(6, [WRITE_BACK])
    tier.fences.before_fill([8])
    assert tier.waits == []


def test_a_restore_waits_for_the_load_of_its_source(tier):
    tier.fences.before_fill([8, 7])
    assert tier.waits == ["loads"]


def test_a_write_back_that_freed_a_slot_is_waited_for_once(tier):
    tier.fences.state_freed(5, [WRITE_BACK])
    for _ in range(2):
        tier.fences.before_fill([])
    assert tier.waits == ["write-back"]
