"""The design's invariants, recounted from the requests, the tree and the allocator."""

from collections import Counter

from sglang_gdn_cache.core.slots import Role
from tests.races.device import WrongState


def check_books(scheduler):
    """Every slot has one role and one owner, and the roles sum to the pool."""
    cache = scheduler.tree_cache
    allocator = scheduler.token_to_kv_pool_allocator.state_slots
    reqs = [req for held in scheduler.request_lists().values() for req in held]
    core, index_of = cache.manager, lambda slot: int(cache.slots.indices[slot.id])
    running = [req.gdn for req in reqs if req.kv.holds_kv]
    assert not any(req.kv.holds_mamba for req in scheduler.waiting_queue)
    assert set(cache.requests.running) == set(running) >= set(core.admission.leaders)

    sources = [source for step in core.steps.unprocessed for source in step.sources]
    pins = Counter(filter(None, sources + [request.source for request in running]))
    owned = {
        Role.LIVE: [request.live for request in running],
        Role.RESERVED: [save.slot for request in running for save in request.pending],
        Role.CHECKPOINT: [entry.slot for entry in core.catalog.entries.values()],
    }
    owned[Role.RESERVED] += [slot for slot in pins if slot.abandoned]
    for role, slots in owned.items():
        assert all(slot.role is role and slot.pins == pins[slot] for slot in slots), role
        assert core.ledger.held[role] == cache.slots_in_use()[role] == len(slots), role
    assert core.ledger.pinned == len(pins)
    assert all(cache.tree.parent(node) is not None for node in core.victims.stateless)
    assert cache.slots.indices.keys() == core.ledger.slots.keys()

    ids = {role: list(map(index_of, slots)) for role, slots in owned.items()}
    assert sorted(index for role in ids for index in ids[role]) == _taken(allocator)
    assert sorted(cache.all_mamba_values_flatten().tolist()) == sorted(ids[Role.CHECKPOINT])
    # Only a pin keeps a checkpoint from eviction, and every pin does.
    assert cache.mamba_protected_size() == sum(slot.role is Role.CHECKPOINT for slot in pins)


def check_checkpoints(cache, kv, states):
    """A node's checkpoint is the state after exactly the tokens on its path."""
    for entry in cache.manager.catalog.entries.values():
        for node in cache.tree_core.collect_path_info([entry.node])[0]:
            assert cache.tree.children(node.node_id) == node.num_children
        path = cache.path_device_indices(entry.node)
        if (
            states[int(cache.slots.indices[entry.slot.id])] != kv[int(path[-1])]
            or len(path) % cache.page_size
        ):
            raise WrongState(f"the checkpoint at depth {len(path)} is not its path's state")


def _taken(allocator):
    """The ids that the allocator has handed out."""
    if hasattr(allocator, "virtual_to_physical"):
        return (allocator.virtual_to_physical > 0).nonzero().flatten().tolist()
    free = allocator.free_slots.tolist()
    assert len(set(free)) == len(free)
    return sorted(set(range(1, allocator.size + 1)) - set(free))
