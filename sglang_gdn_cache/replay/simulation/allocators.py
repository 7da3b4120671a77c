"""KV allocators that count tokens without assigning pages.

No decision depends on which page a token gets, while SGLang's free list and its compaction take
time in proportion to the whole pool on a CPU. The tests compare these with SGLang's own.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
from sglang.srt.mem_cache.kv.storage import KVStorage
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage, StaticPoolShape
from sglang.srt.runtime_context import mamba_cache_chunk_size

from sglang_gdn_cache.replay.geometry import Geometry

_KV, _STATE = "full", "mamba"


class CountedTokens(TokenToKVPoolAllocator):
    def __init__(self, size: int, kv: Any, page: int = 1) -> None:
        super().__init__(size // page * page, torch.float16, "cpu", kv, need_sort=False)
        self.page_size = page

    def clear(self) -> None:
        self.used = 0
        self.free_group = None

    def available_size(self) -> int:
        return int(self.size - self.used)

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size > self.available_size():
            return None
        self.used += need_size
        return torch.ones(need_size, dtype=torch.int64)

    def alloc_extend(
        self, _: Any, starts: torch.Tensor, __: Any, ends: torch.Tensor, *rest: Any, **more: Any
    ) -> torch.Tensor | None:
        return self._grow(starts.tolist(), ends.tolist())

    def alloc_decode(self, _: Any, ends: torch.Tensor, *rest: Any, **more: Any) -> Any:
        return self._grow((ends - 1).tolist(), ends.tolist())

    def free(self, free_index: torch.Tensor) -> None:
        """Free the tokens' pages. SGLang always frees from the start of a page."""
        self.used -= self.paged(free_index.numel())

    def paged(self, tokens: float) -> int:
        return math.ceil(tokens / self.page_size) * self.page_size

    def _grow(self, starts: list[int], ends: list[int]) -> torch.Tensor | None:
        need = sum(map(self.paged, ends)) - sum(map(self.paged, starts))
        if need > self.available_size():
            return None
        self.used += need
        return torch.ones(sum(ends) - sum(starts), dtype=torch.int64)


class _SharedSlots(MambaSlotAllocator):
    def __init__(self, size: int, entry_bytes: int, budget: "SharedBudget") -> None:
        super().__init__(size, "cpu")
        self.entry_bytes = entry_bytes
        self._budget = budget

    @property
    def used(self) -> int:
        return int(self.size - self.free_slots.numel())

    def available_size(self) -> int:
        return self._budget.free_bytes // self.entry_bytes

    def alloc(self, need_size: int) -> torch.Tensor | None:
        return super().alloc(need_size) if self.slots_fit(need_size) else None


class _SharedStorage(StaticKVStorage):
    """Static storage plus the methods that admission calls on unified storage."""

    pending_state_slots = KVStorage.pending_state_slots
    held_state_slots = KVStorage.held_state_slots

    def others_hold_rows(self, req: Any) -> bool:
        held = self.requests.size - self.requests.available_size()
        return bool(held > (req is not None and req.kv.holds_kv))


class SharedBudget(CountedTokens):
    """Stands in for unified memory, where compaction makes any demand fit if its bytes do."""

    pools_share_memory = True

    def __init__(self, geometry: Geometry, memory: int, slots: int, kv: Any, requests: Any) -> None:
        super().__init__(memory // geometry.token_bytes, kv, kv.page_size)
        self._memory, self._geometry = memory, geometry
        self.mamba_allocator = _SharedSlots(slots, geometry.state_bytes, self)
        self.full_attn_allocator = self
        self.entry_bytes = geometry.token_bytes
        self.state = requests.state
        self.state.slots = self.mamba_allocator
        self.storage = _SharedStorage(requests, self)
        self.storage.bind_shape(
            StaticPoolShape(
                has_window=False,
                has_state=True,
                token_capacity=self.size,
                checkpoint_interval=mamba_cache_chunk_size(),
            )
        )

    @property
    def free_bytes(self) -> int:
        geometry, slots = self._geometry, self.mamba_allocator.used
        return self._memory - self.used * geometry.token_bytes - slots * geometry.state_bytes

    def available_size(self) -> int:
        return self.free_bytes // (self._geometry.token_bytes * self.page_size) * self.page_size

    def flush_deferred_full_frees(self) -> None:
        pass

    def pricing_key(self) -> int:
        return self.free_bytes

    def sub_pool_roles(self) -> tuple[str, tuple[()], str]:
        return _KV, (), _STATE

    def page_demands(self, demand: Any) -> dict[str, int]:
        return {_KV: math.ceil(demand.full_tokens / self.page_size), _STATE: demand.state_slots}

    def units_fit(self, demands: dict[str, int]) -> bool:
        return self._bytes(demands, self.page_size) <= self.free_bytes

    fits_after_frees = units_fit

    def state_slots_fit_in_place(self, count: int) -> bool:
        return self.units_fit({_STATE: count})

    def ensure_capacity(self, demand: Any) -> bool:
        return self.units_fit(self.page_demands(demand))

    def admits(
        self, demand: Any, *, evictable: dict[str, int] | None = None, empty_pool: bool = False
    ) -> bool:
        room = self._memory if empty_pool else self.free_bytes + self._bytes(evictable or {})
        return self._bytes(self.page_demands(demand), self.page_size) <= room

    def owner_tokens_only_owner_frees_serve(self, owner_pages: int) -> int:
        return 0

    def prealloc_shortfall(self, demand: Any) -> str | None:
        return None if self.ensure_capacity(demand) else "the memory is full"

    def scoped_physical_takes(self, demand: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def _bytes(self, units: dict[str, int], unit_tokens: int = 1) -> int:
        kv = units.get(_KV, 0) * unit_tokens * self._geometry.token_bytes
        return kv + units.get(_STATE, 0) * self._geometry.state_bytes
