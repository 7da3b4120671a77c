"""A host tier whose pools only count, under SGLang's own controller and tree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.simulation.pools import Pools

Transferred = Callable[[int, bool], None]


class CountedHostPool:
    """The members of SGLang's `HostKVCache` that a server with no storage uses."""

    layout, device = "page_first_direct", "cpu"
    layer_num = dcp_size = 1
    shared_allocation_domain = None
    can_use_write_back_jit = stores_page_envelope = backup_needs_host_wait = False

    def __init__(self, memory: int, entry_bytes: int, page: int, moved: Transferred) -> None:
        self.size = self.logical_size = memory // entry_bytes // page * page
        self.page_size = self.logical_page_size = page
        self.size_per_token, self._moved = entry_bytes, moved
        self.clear()

    def clear(self) -> None:
        self.used = 0

    def available_size(self) -> int:
        return self.size - self.used

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size > self.available_size():
            return None
        self.used += need_size
        return torch.ones(need_size, dtype=torch.int64)

    def free(self, indices: torch.Tensor) -> int:
        self.used -= len(indices)
        return len(indices)

    def prepare_transfer_indices(self, host: Any, device: Any, io_backend: str) -> tuple[Any, Any]:
        return host, device

    def backup_from_device_all_layer_physical(self, _: Any, rows: torch.Tensor, *rest: Any) -> None:
        self._moved(len(rows) * self.size_per_token, False)

    def load_to_device_per_layer_physical(
        self, _: Any, rows: torch.Tensor, *rest: Any, **more: Any
    ) -> None:
        self._moved(len(rows) * self.size_per_token, True)

    def destroy(self) -> None:
        pass


@contextmanager
def counted_host_pools(setup: Setup, pools: Pools, moved: Transferred) -> Iterator[None]:
    """Give any cache that is built in this context a counted host tier.

    Like `--hicache-size`, `setup.host_memory` is divided in the ratio of what each pool can hold on
    the device. Under unified memory, our cache has a ratio of its own.
    """
    geometry, allocator = setup.geometry, pools.allocator
    kv = allocator.size * geometry.token_bytes
    states = allocator.state_slots.size * geometry.state_bytes
    memory = setup.host_memory or round((kv + states) * setup.host_ratio)
    if settings.enabled() and allocator.pools_share_memory and setup.host_memory:
        states = kv // settings.Settings.from_environment().host_kv_ratio
    for_kv = memory * kv // (kv + states)
    kv_pool = CountedHostPool(for_kv, geometry.token_bytes, setup.page_size, moved)
    state_pool = CountedHostPool(memory - for_kv, geometry.state_bytes, 1, moved)
    if not kv_pool.size or not state_pool.size:
        raise ReplayError("The host cannot hold one checkpoint. Give a larger --host-memory.")
    with mock.patch.multiple(
        hybrid_pool_assembler,
        build_kv_host_pool=lambda **_: kv_pool,
        build_mamba_host_pool=lambda *_, **__: state_pool,
    ):
        yield


def wait_for_blocking_writes(cache: Any, moved: Transferred) -> None:
    """Report a stall to `moved` whenever `cache` waits for a write to free device memory.

    Other writes to the host run beside the steps.
    """
    check = cache.writing_check

    def writing_check(write_back: bool = False, **more: Any) -> None:
        blocks = write_back and bool(cache.ongoing_write_through or cache.queued_backups)
        check(write_back, **more)
        if blocks and not cache.ongoing_write_through:
            moved(0, True)

    cache.writing_check = writing_check
