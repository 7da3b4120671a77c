"""How full the pools are. For observers: under unified memory, what is free is an estimate."""

from typing import NamedTuple, cast

import numpy as np
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.alloc.chain import ChainAllocator

from sglang_gdn_cache.core import Role


class Usage(NamedTuple):
    slots: dict[str, int]
    """By role."""
    bytes: dict[tuple[str, str], int]
    """By pool and use."""


class Pools:
    """The sizes of the KV and state pools. Build it while they are empty."""

    def __init__(
        self, allocator: BaseTokenToKVPoolAllocator, slot_bytes: int, max_running: int
    ) -> None:
        self._allocator, self.slot_bytes = allocator, slot_bytes
        self.slots = allocator.state_slots.schedulable_available_size()
        self.max_running = min(max_running, self.slots)
        self._tokens = allocator.available_size()
        if allocator.pools_share_memory:
            unified = cast(ChainAllocator, allocator)
            assert unified.mamba_allocator is not None
            self.slot_bytes = unified.mamba_allocator.entry_bytes
            self.token_bytes = unified.full_attn_allocator.entry_bytes
        else:
            kv_bytes = allocator.get_kvcache().get_kv_size_bytes()
            self.token_bytes = int(np.sum(kv_bytes)) // (allocator.size + allocator.page_size)
        self.kv_bytes = self._tokens * self.token_bytes
        self.empty = self.usage(dict.fromkeys(Role, 0))

    def usage(self, held: dict[str, int]) -> Usage:
        """`held` counts the slots in each role but `free`."""
        allocator = self._allocator
        # Under unified memory, `available_size` counts slots whose bytes the KV has taken.
        free = allocator.state_slots.schedulable_available_size()
        slots, states = held | {Role.FREE: free}, sum(held.values()) * self.slot_bytes
        if allocator.pools_share_memory:
            tokens = cast(ChainAllocator, allocator).full_attn_allocator.allocated_count()
            kv = tokens * self.token_bytes
            uses = {"states": states, "kv": kv, "free": max(self.kv_bytes - states - kv, 0)}
            return Usage(slots, {("shared", use): size for use, size in uses.items()})
        free_kv = allocator.available_size() * self.token_bytes
        return Usage(
            slots,
            {
                ("states", "states"): states,
                ("states", "free"): free * self.slot_bytes,
                ("kv", "kv"): self.kv_bytes - free_kv,
                ("kv", "free"): free_kv,
            },
        )
