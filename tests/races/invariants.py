"""The design's invariants, recounted from the requests, the tree and the allocator."""

from collections import Counter

from sglang_gdn_cache.core.slots import Role
from tests.races.device import WrongState


def check_books(scheduler):
    """Every slot has one role and one owner, and the roles sum to the pool."""
    cache = scheduler.tree_cache
    allocator = scheduler.token_to_kv_pool_allocator.state_slots
    reqs = [req for held in scheduler.request_lists().values() for req in held]
    runs = [req.gdn.run for req in reqs if req.kv.holds_kv]
    assert not any(req.kv.holds_mamba for req in scheduler.waiting_queue)

    sources = [op.source for step in cache.steps._unprocessed for op in step.ops]
    pins = Counter(filter(None, sources + [run.source for run in runs]))
    owned = {
        Role.LIVE: [run.live for run in runs],
        Role.RESERVED: [save.slot for run in runs for save in run.pending],
        Role.CHECKPOINT: [entry.slot for entry in cache.checkpoints._entries.values()],
    }
    owned[Role.RESERVED] += [slot for slot in pins if slot.abandoned]
    for role, slots in owned.items():
        assert all(slot.role is role and slot.pins == pins[slot] for slot in slots), role
        assert cache.pool.held[role] == cache.pool.counts()[role] == len(slots), role
    assert cache.pool.pinned == len(pins)

    ids = {role: [int(slot.index) for slot in slots] for role, slots in owned.items()}
    assert sorted(index for role in ids for index in ids[role]) == _taken(allocator)
    assert sorted(cache.all_mamba_values_flatten().tolist()) == sorted(ids[Role.CHECKPOINT])
    # Only a pin keeps a checkpoint from eviction, and every pin does.
    assert cache.mamba_protected_size() == sum(slot.role is Role.CHECKPOINT for slot in pins)
    assert set(cache.prefilling.values()) <= set(runs)


def check_checkpoints(cache, kv, states):
    """A node's checkpoint is the state after exactly the tokens on its path."""
    for entry in cache.checkpoints._entries.values():
        path = cache.path_device_indices(entry.node)
        if states[int(entry.slot.index)] != kv[int(path[-1])] or len(path) % cache.page_size:
            raise WrongState(f"the checkpoint at depth {len(path)} is not its path's state")


def _taken(allocator):
    """The ids that the allocator has handed out."""
    if hasattr(allocator, "virtual_to_physical"):
        return (allocator.virtual_to_physical > 0).nonzero().flatten().tolist()
    free = allocator.free_slots.tolist()
    assert len(set(free)) == len(free)
    return sorted(set(range(1, allocator.size + 1)) - set(free))
