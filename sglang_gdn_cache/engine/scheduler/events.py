"""The events port: writes checkpoints, and the blocks that lead to them, as SGLang's KV events."""

from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace
from sglang.srt.disaggregation.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    StorageMedium,
)
from sglang.srt.mem_cache.events import KVCacheEventRecorder, mm_routing_spans
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.mem_cache.utils import hash_str_to_int64

from sglang_gdn_cache.core import Block, Node, Tier

# Each consumer skips by another rule. Dynamo skips an unknown owner, and SGLang's routers an
# unknown medium. But one of those applies such a removal to every tier, so a checkpoint's id is
# the complement of its last block's hash, and never the hash itself.
OWNER = "gdn-cache"
MEDIUM_PREFIX = "STATE_"

_MEDIA = {Tier.DEVICE: StorageMedium.GPU, Tier.HOST: StorageMedium.CPU}


class CheckpointEvents:
    """With `restorable_blocks`, the core's block events take the place of SGLang's."""

    def __init__(self, cache: UnifiedRadixCache, restorable_blocks: bool) -> None:
        self._core, self._restorable_blocks = cache.tree_core, restorable_blocks
        self._out = KVCacheEventRecorder(enabled=True, page_size=cache.page_size)
        self._sessions: dict[int, str] = {}
        """For each block on the device that a session stored, that session."""

    def keep(self, events: list[object]) -> list[object]:
        """Return those of SGLang's own `events` that are to go out, and note their sessions."""
        if not self._restorable_blocks:
            return events
        kept = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self._sessions.clear()
            if not isinstance(event, BlockStored | BlockRemoved) or event.ownership:
                kept.append(event)
            elif event.medium == StorageMedium.GPU:
                self._note_sessions(event.block_hashes, getattr(event, "session_id", None))
        return kept

    def take(self) -> list[object]:
        """The events that the core has announced since the last call."""
        return self._out.take()

    def last_block(self, node: Node, is_plain: bool) -> int:
        if is_plain:  # Only then is a page's key in storage the same as its hash in an event.
            return hash_str_to_int64(cast(str, self._core.get_last_hash_value(node)))
        return self.blocks([node])[-1].hash

    def path(self, node: Node) -> list[Node]:
        return [each.node_id for each in self._core.collect_path_info([node])[0]]

    def blocks(self, nodes: Sequence[Node]) -> list[Block]:
        pages = (page for n in nodes for page in self._core.storage_event_metadata(n).values())
        return [Block(page.block_hashes[0], page) for page in pages]

    def checkpoint_stored(self, block: int, tier: Tier) -> None:
        self._out.enqueue(
            BlockStored(
                block_hashes=[~block],
                parent_block_hash=block,
                token_ids=[],
                block_size=0,
                lora_id=None,
                medium=MEDIUM_PREFIX + _MEDIA[tier].value,
                ownership=OWNER,
            )
        )

    def checkpoint_removed(self, block: int, tier: Tier) -> None:
        self._out.enqueue(BlockRemoved([~block], MEDIUM_PREFIX + _MEDIA[tier].value, OWNER))

    def blocks_stored(self, blocks: Sequence[Block], tier: Tier) -> None:
        for block in blocks:
            page = cast(BlockStored, block.event)
            page = replace(page, medium=_MEDIA[tier], session_id=self._sessions.get(block.hash))
            if self._core.kv_events.dynamo_format:
                spans = mm_routing_spans(page.token_ids, page.block_size, 1)
                page = replace(page, mm_routing_spans=spans)
            self._out.enqueue(page)

    def blocks_removed(self, hashes: list[int], tier: Tier) -> None:
        self._out.enqueue(BlockRemoved(hashes, _MEDIA[tier]))

    def _note_sessions(self, blocks: list[int], session: str | None) -> None:
        if session is not None:
            self._sessions.update(dict.fromkeys(blocks, session))
        elif self._sessions:
            for block in blocks:
                self._sessions.pop(block, None)
