"""The checkpoints on SGLang's tree: publishing them, finding them, and seeing them leave."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from sglang_gdn_cache.core.placement import Place
from sglang_gdn_cache.core.reasons import Reason, Skip
from sglang_gdn_cache.core.slots import Role, Slot, StateError
from sglang_gdn_cache.engine.scheduler.evidence import Trace, trace_of
from sglang_gdn_cache.engine.scheduler.prefixes import Prefix
from sglang_gdn_cache.engine.scheduler.records import Run, Save

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache


@dataclass(slots=True)
class _Entry:
    slot: Slot
    node: int
    trace: Trace


class Checkpoints:
    """Stands in for the state component's part in an insert and in a free.

    The tree hands back the tensor that it was given, so a slot is recognised by that
    tensor's address, without reading its id from the device.
    """

    def __init__(self, cache: "GdnRadixCache") -> None:
        self._cache = cache
        self._entries: dict[int, _Entry] = {}
        self._prefixes: dict[Prefix, _Entry] = {}
        self._offered: Slot | None = None
        self._accepted = False
        self._leaving: Slot | None = None

    def has(self, prefix: Prefix) -> bool:
        return prefix in self._prefixes

    def at(self, req: Any) -> Slot:
        """The checkpoint that `req` matched."""
        node, depth = req.last_node, req.prefix_len
        index = self._cache.tree_core.get_component_device_value(node, ComponentType.MAMBA)
        if index is None:
            raise StateError(f"request {req.rid} matched {depth} tokens that have no state")
        if index.data_ptr() not in self._entries:
            # The host tier brought it back, into a slot of its own choosing.
            slot = self._cache.pool.adopt(index, Role.CHECKPOINT)
            slot.warm, slot.depth = True, depth
            self._register(slot, node, trace_of(req, depth))
        return self._entries[index.data_ptr()].slot

    def publish(self, req: Any, run: Run, save: Save, depth: int) -> None:
        """Hand a frozen slot to the node for `req`'s first `depth` tokens, or free it."""
        cache, slot = self._cache, save.slot
        cache.worker.fences.before_publish(slot.writer)
        self._offered, self._accepted = slot, False
        try:
            cache.insert_request(req, depth)
        finally:
            self._offered = None
        if not self._accepted:
            cache.stats.skips[Skip.EXISTS] += 1
            cache.pool.release(slot)
            return
        cache.pool.publish(slot)
        cache.pool.lock_while_pinned(slot, req.last_node)
        trace = save.trace or trace_of(req, depth)
        self._register(slot, req.last_node, trace)
        cache.stats.saves[save.place] += 1
        cache.note_published(req, req.last_node, depth, save.place)
        if save.place is Place.REPLY:
            if run.reply_checkpoint in self._prefixes:
                self._supersede(self._prefixes[run.reply_checkpoint], req.last_node)
            run.reply_checkpoint = trace.prefix

    def take_over(self, slot: Slot) -> None:
        """Take `slot`, the only evictable checkpoint, off its node and make it live."""
        self._leaving = slot
        try:
            self._cache.evict(EvictParams(mamba_num=1))
        finally:
            self._leaving = None
        if slot.index.data_ptr() in self._entries:
            raise StateError("the tree kept a checkpoint that a request was admitted to take over")
        self._cache.stats.evictions += 1
        self._cache.pool.take_over(slot)

    def prepare_for_caching_req(
        self, req: Any, insert_params: Any, token_ids_len: int, is_finished: bool
    ) -> int:
        """The one door into the tree: a state enters only under a key of its own depth."""
        slot = self._offered
        if slot is None:
            insert_params.allow_missing_mamba = True
        elif (
            slot.warm and slot.depth == token_ids_len and token_ids_len % self._cache.page_size == 0
        ):
            insert_params.mamba_value = slot.index
        else:
            raise StateError(f"a state of depth {slot.depth} was keyed by {token_ids_len} tokens")
        return token_ids_len

    def cleanup_after_caching_req(
        self, req: Any, is_finished: bool, insert_result: Any = None, insert_params: Any = None
    ) -> None:
        self._accepted = insert_result is not None and not insert_result.mamba_exist

    def freed_by_tree(self, index: torch.Tensor) -> None:
        cache = self._cache
        entry = self._entries.pop(index.data_ptr(), None)
        if entry is None:
            cache.stats.evictions += len(index)
            cache.token_to_kv_pool_allocator.state_slots.free(index)
            return
        self._prefixes.pop(entry.trace.prefix, None)
        if not entry.slot.abandoned:
            cache.evidence.record(entry.trace, Reason.EVICTED)
        if entry.slot is not self._leaving:
            cache.stats.evictions += not entry.slot.abandoned
            cache.pool.release(entry.slot)

    def _register(self, slot: Slot, node: int, trace: Trace) -> None:
        self._entries[slot.index.data_ptr()] = self._prefixes[trace.prefix] = _Entry(
            slot, node, trace
        )

    def _supersede(self, entry: _Entry, successor: int) -> None:
        if not entry.slot.pins:
            entry.slot.abandoned = True  # So that its leaving does not count as an eviction.
            entry.slot.abandoned = self._cache.drop_checkpoint(entry.node, successor)
