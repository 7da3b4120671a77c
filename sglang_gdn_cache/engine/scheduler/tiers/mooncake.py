"""SGLang's `mooncake` back end, with the writer's identity in each key and a checksum.

An object is its data followed by the header that a sealed file has. One put writes both, so neither
eviction nor a second writer can part them.
"""

import ctypes
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, PoolTransfer
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import (
    MooncakeHostTensorAllocator,
    MooncakeStore,
)
from typing_extensions import override

from sglang_gdn_cache.engine.scheduler.tiers.sealed import FINDINGS, HEADER, header_of, page_of

logger = logging.getLogger(__name__)

_AT_ONCE = 4096
_MAYBE_RESIZED = (-600, -800)
"""Mooncake's INVALID_PARAMS and TRANSFER_FAIL, as a get of a longer or shorter object returns."""

Spans = Sequence[int | Sequence[int]]
"""An address or a size for each object, or several where it lies in several buffers."""


class MooncakeObjects(MooncakeStore):
    """The transfers run on SGLang's storage threads, to and from the host's pools."""

    identity = ""

    def __init__(self, storage_config: HiCacheStorageConfig, mem_pool: HostKVCache) -> None:
        super().__init__(storage_config, mem_pool)
        self.damaged: deque[str] = deque(maxlen=FINDINGS)
        """The latest pages whose objects were resized or altered."""
        # SGLang gives all ranks one key for MLA's KV, even if a draft's sharded KV is packed in it.
        self._rank = "all" if storage_config.rank_replicated else storage_config.tp_rank
        self._puts, self._gets = _Headers(self), _Headers(self)

    @override
    def _tag_keys(self, keys: Sequence[str]) -> list[str]:
        """Begin each key with its writer's identity and rank."""
        return super()._tag_keys([f"{self.identity}-{self._rank}-{key}" for key in keys])

    @override
    def _get_hybrid_page_component_keys(
        self, page_keys: list[str], transfer: PoolTransfer, pool_suffix: str | None = None
    ) -> tuple[list[str], int]:
        """Name an object for each further part of a state, in the order of `hooks/pages.py`."""
        keys, each = super()._get_hybrid_page_component_keys(page_keys, transfer, pool_suffix)
        if transfer.name != PoolName.MAMBA:
            return keys, each
        more = len(cast(MambaPoolHost, self.registered_pools[transfer.name]).slot_state_buffers)
        named: list[str] = []
        for start in range(0, len(keys), each):
            named += keys[start : start + each]
            named += [f"{keys[start]}_more_{part}" for part in range(more)]
        return named, each + more

    @override
    def _put_batch_zero_copy_impl(
        self,
        key_strs: list[str],
        buffer_ptrs: Spans,
        buffer_sizes: Spans,
        group_ids: list[str] | None = None,
        session_ids: list[str] | None = None,
    ) -> list[int]:
        """Put objects, each with a format version and a checksum."""
        results: list[int] = []
        with self._puts.lock:
            for some, ptrs, sizes in self._puts.appended_to(buffer_ptrs, buffer_sizes):
                for key, (*data, header) in zip(key_strs[some], _views(ptrs, sizes), strict=True):
                    header[:] = header_of(key, data)
                ids = group_ids and group_ids[some], session_ids and session_ids[some]
                results += super()._put_batch_zero_copy_impl(key_strs[some], ptrs, sizes, *ids)
        return results

    @override
    def _get_batch_zero_copy_impl(
        self, key_strs: list[str], buffer_ptrs: Spans, buffer_sizes: Spans
    ) -> list[int]:
        """Get objects, and check each."""
        results: list[int] = []
        with self._gets.lock:
            for some, ptrs, sizes in self._gets.appended_to(buffer_ptrs, buffer_sizes):
                found = super()._get_batch_zero_copy_impl(key_strs[some], ptrs, sizes)
                results += map(self._checked, key_strs[some], _views(ptrs, sizes), found)
        return results

    def _checked(self, key: str, parts: Sequence[memoryview], result: int) -> int:
        """The result of a get, or an error if the object is damaged, which is then removed."""
        size = sum(map(len, parts))
        if result >= 0:
            if result == size and parts[-1] == header_of(key, parts[:-1]):
                return result
        elif result not in _MAYBE_RESIZED or (held := self.store.get_size(key)) < 0 or held == size:
            return result  # It was evicted, or its holder cannot be reached.
        logger.warning("GDN cache: the object %r is damaged, and is being removed.", key)
        self.damaged.append(page_of(key.rpartition("-")[2]))
        # A key that exists is never written again, and our own lookup has leased this one.
        self.store.remove(key, force=True)
        return -1


class _Headers:
    """Room for the headers of one batch, in memory that Mooncake can transfer. Hold `lock`."""

    def __init__(self, backend: MooncakeStore) -> None:
        self.lock, self._allocator = threading.Lock(), MooncakeHostTensorAllocator()
        self._room: torch.Tensor = self._allocator.allocate((_AT_ONCE, HEADER.size), torch.uint8)
        backend.register_buffer(self._room)

    def appended_to(
        self, ptrs: Spans, sizes: Spans
    ) -> Iterator[tuple[slice, list[list[int]], list[list[int]]]]:
        """The objects in batches, each with a header as its last buffer."""
        base = self._room.data_ptr()
        for start in range(0, len(ptrs), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            yield (
                some,
                [[*_listed(each), base + i * HEADER.size] for i, each in enumerate(ptrs[some])],
                [[*_listed(each), HEADER.size] for each in sizes[some]],
            )


def _listed(span: int | Sequence[int]) -> Sequence[int]:
    return [span] if isinstance(span, int) else span


def _views(ptrs: list[list[int]], sizes: list[list[int]]) -> Iterator[list[memoryview]]:
    for each in map(zip, ptrs, sizes):
        yield [memoryview((ctypes.c_char * size).from_address(at)).cast("B") for at, size in each]
