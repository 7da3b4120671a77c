"""The allocator port, over SGLang's state pool. Separate pools and unified memory look alike."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.kv.alloc.chain import ChainAllocator
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.core import Request, SlotId, StateError
from sglang_gdn_cache.engine.scheduler.ranks import Ranks
from sglang_gdn_cache.engine.scheduler.requests import Requests

_MOST_IDLE = 1 / 32
"""The share of unified memory that may lie in holes of the KV while saves evict."""


class PoolAllocator:
    """SGLang names a slot by a tensor on the device, which the host must not wait to read.

    It hands back the very tensor that it was given, so that tensor's address serves as the id.
    `adopt` gives a slot its id when it leaves the pool, and any other tensor is an error.
    """

    def __init__(self, cache: UnifiedRadixCache, requests: Requests, ranks: Ranks) -> None:
        self._cache, self._requests = cache, requests
        self._pools = cache.token_to_kv_pool_allocator
        self._slots = self._pools.state_slots
        self.shares_memory = self._pools.pools_share_memory
        # Pipeline stages hold different layers, yet must weigh their checkpoints alike.
        self.size = int(ranks.first(self._slots.size))
        self.kv_tokens = int(ranks.first(self._pools.size))
        self.state_tokens = ranks.first(self._own_state_tokens())
        self._gathered: list[SlotId] | None = None
        self._lacked_room = False
        """Whether a save has found no room in unified memory since the latest admission."""
        self.indices: dict[SlotId, torch.Tensor] = {}
        """Each slot in use, as a vector of one int64."""

    def _own_state_tokens(self) -> float:
        if not self.shares_memory:
            return self._pools.size / self._slots.size
        pools = cast(ChainAllocator, self._pools)
        assert pools.mamba_allocator is not None
        return pools.mamba_allocator.entry_bytes / pools.full_attn_allocator.entry_bytes

    def adopt(self, index: torch.Tensor) -> SlotId:
        """Give an id to a slot that has just left the pool."""
        if index.dtype != torch.int64 or index.shape != (1,):
            index = index.reshape(1).to(torch.int64)
        if (slot := SlotId(index.data_ptr())) in self.indices:
            raise StateError("the pool has handed out a state slot that is still in use")
        self.indices[slot] = index
        return slot

    def id_of(self, index: torch.Tensor) -> SlotId:
        """The id of a slot that SGLang hands back."""
        if (slot := SlotId(index.data_ptr())) not in self.indices:
            raise StateError("SGLang names a state slot by a tensor that the cache never gave it")
        return slot

    def has_room(self) -> bool:
        fits = self.has_spare(1)
        self._lacked_room |= self.shares_memory and not fits
        return fits

    def has_spare(self, slots: int) -> bool:
        if self.shares_memory:
            return cast(ChainAllocator, self._pools).state_slots_fit_in_place(slots)
        return self._slots.slots_fit(slots)

    def lacks(self, tokens: int, slots: int) -> tuple[bool, bool]:
        """Whether this much KV would need an eviction, and whether this many slots would."""
        if self.shares_memory:
            tokens += math.ceil(slots * self.state_tokens)
        return self._pools.available_size() < tokens, not self._slots.slots_fit(slots)

    def rebalance(self, tokens: int) -> None:
        """Have unified memory compact, if saves lack room while much more than `tokens` lies idle.

        Saves never compact, so their share could not grow when prompts get shorter. This runs at
        an admission, where SGLang compacts for a request's own slots too.
        """
        if not self._lacked_room:
            return
        self._lacked_room, idle = False, math.ceil(_MOST_IDLE * self.kv_tokens / self.state_tokens)
        if (
            self._slots.slots_fit(idle + math.ceil(tokens / self.state_tokens) + 1)
            and (taken := self._slots.alloc(idle + 1)) is not None
        ):
            self._slots.free(taken)

    def take(self) -> SlotId | None:
        if self.has_room() and (index := self._slots.alloc(1)) is not None:
            return self.adopt(index)
        with self.gathering() as freed:
            self._cache.evict(EvictParams(mamba_num=1))
            return freed.pop() if freed else None

    @contextmanager
    def gathering(self) -> Iterator[list[SlotId]]:
        """List the slots that are given back. Those left in the list enter the pool together."""
        self._gathered = freed = list[SlotId]()
        yield freed
        self._gathered = None
        if indices := [self.indices.pop(slot) for slot in freed]:
            self._slots.free(torch.cat(indices) if len(indices) > 1 else indices[0])

    def adopt_bound(self, request: Request) -> SlotId:
        index = self._requests.running[request].kv.mamba_pool_idx
        if index is None:
            raise StateError(f"request {request.name} is in a batch without a slot")
        return self.adopt(index)

    def give_back(self, slot: SlotId) -> None:
        if self._gathered is None:
            self._slots.free(self.indices.pop(slot))
        else:
            self._gathered.append(slot)
