import pytest

from sglang_gdn_cache.core.slots import Ledger, Role, StateError


class Pool(Ledger):
    def __init__(self):
        self.returned = []
        super().__init__(self.returned.append)

    def written(self, index, step=1):
        slot = self.adopt(index, Role.LIVE)
        self.write(slot, depth=10, step=step)
        return slot


def test_a_promotion_keeps_the_state_and_leaves_the_request_a_cold_slot():
    pool = Pool()
    old, replacement = pool.written(1), pool.adopt(2, Role.RESERVED)
    pool.freeze(old, replacement)
    pool.publish(old, node=7)
    assert (old.role, old.warm, old.depth) == (Role.CHECKPOINT, True, 10)
    assert (replacement.role, replacement.warm) == (Role.LIVE, False)
    assert +pool.held == {Role.LIVE: 1, Role.CHECKPOINT: 1}


def test_a_released_slot_returns_with_its_last_pin():
    pool = Pool()
    slot = pool.written(1)
    pool.pin(slot)
    pool.pin(slot)
    pool.release(slot)
    pool.unpin(slot)
    assert (pool.returned, pool.pinned, slot.warm) == ([], 1, True)
    pool.unpin(slot)
    assert (pool.returned, pool.pinned, slot.warm, +pool.held) == ([1], 0, False, {})


def test_the_end_of_a_pin_frees_no_slot_that_is_wanted():
    pool = Pool()
    slot = pool.adopt(1, Role.CHECKPOINT)
    pool.pin(slot)
    pool.unpin(slot)
    assert (slot.role, pool.returned) == (Role.CHECKPOINT, [])


def test_a_new_slot_may_still_be_written_by_the_latest_writer_of_any_freed_one():
    pool = Pool()
    late, early, _ = pool.written(1, step=7), pool.written(2, step=3), pool.written(3, step=9)
    pool.release(late)
    pool.release(early)
    assert pool.adopt(1, Role.LIVE).writer == 7


def test_a_take_over_keeps_the_state():
    pool = Pool()
    slot = pool.written(1)
    pool.freeze(slot, None)
    pool.publish(slot, node=7)
    pool.take_over(slot)
    assert (slot.role, slot.warm, slot.depth, pool.returned) == (Role.LIVE, True, 10, [])


def test_no_forward_writes_a_checkpoint_or_a_pinned_slot():
    pool = Pool()
    pinned = pool.adopt(1, Role.RESERVED)
    pool.pin(pinned)
    for slot in (pinned, pool.adopt(2, Role.CHECKPOINT)):
        with pytest.raises(StateError, match="would write"):
            pool.write(slot, depth=11, step=2)


def test_a_live_slot_is_not_published_unfrozen():
    pool = Pool()
    with pytest.raises(StateError, match="live slot cannot become checkpoint"):
        pool.publish(pool.written(1), node=7)


def test_a_slot_is_not_freed_twice():
    pool = Pool()
    slot = pool.written(1)
    pool.release(slot)
    with pytest.raises(StateError):
        pool.release(slot)
    assert pool.returned == [1]
