"""Roles and pins over SGLang's state pool, whose allocator keeps the free list."""

from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.runtime_context import get_server_args

from sglang_gdn_cache.core.slots import Ledger, Role, Slot


def slots_per_request() -> int:
    """A request holds one slot. Left to choose, we keep as many again for checkpoints."""
    return 2 if get_server_args().max_running_requests is None else 1


class SlotPool(Ledger):
    """Works through the storage interface, so separate pools and unified memory look alike."""

    def __init__(self, cache: Any) -> None:
        super().__init__()
        self._cache = cache
        self._allocator = cache.token_to_kv_pool_allocator.state_slots
        self._tree_locks: dict[Slot, Any] = {}

    @property
    def free(self) -> int:
        return int(self._allocator.schedulable_available_size())

    @property
    def borrowed(self) -> int:
        """Slots that a save or a restore holds for the moment."""
        return self.held[Role.RESERVED] + self.pinned

    def counts(self) -> dict[str, int]:
        # The tree also holds checkpoints that the host tier loaded and nobody has hit yet.
        checkpoints = self._cache.mamba_evictable_size() + self._cache.mamba_protected_size()
        return {
            Role.FREE: self._allocator.available_size(),
            Role.LIVE: self.held[Role.LIVE],
            Role.RESERVED: self.held[Role.RESERVED],
            Role.CHECKPOINT: checkpoints,
        }

    def reserve(self) -> Slot | None:
        """Borrow a slot for a save, evicting if none is free. None if that fails too."""
        index = self._allocator.alloc(1)
        if index is None:
            self._cache.evict_for_alloc(KVDemand(state_slots=1))
            index = self._allocator.alloc(1)
        return None if index is None else self.adopt(index, Role.RESERVED)

    def adopt(self, index: torch.Tensor, role: Role) -> Slot:
        return super().adopt(index.reshape(1).to(torch.int64), role)

    def pin_on(self, slot: Slot, node: int) -> None:
        """Pin a checkpoint, which takes a lock on its tree node."""
        self.pin(slot)
        self.lock_while_pinned(slot, node)

    def lock_while_pinned(self, slot: Slot, node: int) -> None:
        if slot.pins and slot not in self._tree_locks:
            self._tree_locks[slot] = self._cache.lock(node)

    def unpin(self, slot: Slot) -> None:
        super().unpin(slot)
        if not slot.pins:
            self._cache.unlock(self._tree_locks.pop(slot, None))

    def _give_back(self, slot: Slot) -> None:
        self._allocator.free(slot.index)
