"""Checkpoints in SGLang's KV event stream, and block events for what can be restored alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from sglang.srt.disaggregation.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    StorageMedium,
)
from sglang.srt.mem_cache.events import KVCacheEventRecorder, mm_routing_spans
from sglang.srt.mem_cache.utils import hash_str_to_int64

from sglang_gdn_cache.core.catalog import Catalog, Entry
from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.core.routing.coverage import Coverage
from sglang_gdn_cache.core.slots import Node
from sglang_gdn_cache.engine.seams.routing_shapes import EventCache, Recorder, StoredBlocks

# Each consumer skips by another rule. Dynamo skips an unknown owner, and SGLang's routers an
# unknown medium. But one of those applies such a removal to every tier, so a checkpoint's id is
# the complement of its last block's hash, and never the hash itself.
OWNER = "gdn-cache"
MEDIUM_PREFIX = "STATE_"

_Place = tuple[int, StorageMedium]
"""The hash of a checkpoint's last block, and its tier."""


class CheckpointEvents:
    """Whenever SGLang takes its events, this adds the net change since the last time."""

    def __init__(self, cache: EventCache, manager: Manager) -> None:
        self._core, self._manager = cache.tree_core, manager
        self._take: Callable[[], list[object]] = cache.take_events
        self._out: Recorder = KVCacheEventRecorder(enabled=True, page_size=cache.page_size)
        self._catalog: Catalog | None = None

    def take(self) -> list[object]:
        theirs, catalog = self._kept(self._take()), self._manager.catalog
        if catalog is not self._catalog:  # A flush, which SGLang's own event announces.
            self._catalog, catalog.changed = catalog, dict.fromkeys(catalog.entries)
            self._start_empty()
        if not catalog.changed:
            return theirs
        changed, catalog.changed = catalog.changed, {}
        before = {node: self._places.pop(node) for node in changed if node in self._places}
        entries = filter(None, map(catalog.entries.get, changed))
        # Stores come first, so that what is both left and taken up never seems to be gone.
        for entry in sorted(entries, key=lambda entry: entry.trace.prefix.depth):
            node, medium = entry.node, _medium_of(entry)
            block, earlier = before.get(node) or (self._last_block(entry), None)
            self._places[node] = block, medium
            if medium is earlier:
                del before[node]
            else:
                self._stored(node, (block, medium))
        for node, place in before.items():
            self._removed(node, place)
        return theirs + self._out.take()

    def _start_empty(self) -> None:
        self._places: dict[Node, _Place] = {}
        # In SGLang's default format, equal tokens under two extra keys have one hash.
        self._copies: Counter[_Place] = Counter()

    def _kept(self, events: list[object]) -> list[object]:
        return events

    def _stored(self, node: Node, place: _Place) -> None:
        self._copies[place] += 1
        if self._copies[place] == 1:
            block, medium = place
            self._out.enqueue(
                BlockStored(
                    block_hashes=[~block],
                    parent_block_hash=block,
                    token_ids=[],
                    block_size=0,
                    lora_id=None,
                    medium=MEDIUM_PREFIX + medium.value,
                    ownership=OWNER,
                )
            )

    def _removed(self, node: Node, place: _Place) -> None:
        self._copies[place] -= 1
        if not self._copies[place]:
            del self._copies[place]
            block, medium = place
            self._out.enqueue(BlockRemoved([~block], MEDIUM_PREFIX + medium.value, OWNER))

    def _last_block(self, entry: Entry) -> int:
        if entry.trace.prefix.namespace == (None, None):
            # Only here is a page's key in storage the same as its hash in an event.
            return hash_str_to_int64(self._core.get_last_hash_value(entry.node))
        *_, last = self._pages(entry.node)
        return last.block_hashes[0]

    def _pages(self, node: Node) -> Iterator[StoredBlocks]:
        return iter(self._core.storage_event_metadata(node).values())


class RestorableEvents(CheckpointEvents):
    """In place of SGLang's block events, each tier has the blocks that lead to its checkpoints."""

    def __init__(self, cache: EventCache, manager: Manager) -> None:
        super().__init__(cache, manager)
        self._sessions: dict[int, str] = {}
        """For each block on the device that a session stored, that session."""

    def _start_empty(self) -> None:
        super()._start_empty()
        self._covered: dict[StorageMedium, Coverage] = defaultdict(Coverage)

    def _kept(self, events: list[object]) -> list[object]:
        kept = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self._sessions.clear()
            if not isinstance(event, BlockStored | BlockRemoved) or event.ownership:
                kept.append(event)
            elif event.medium == StorageMedium.GPU:
                self._note_sessions(event.block_hashes, getattr(event, "session_id", None))
        return kept

    def _note_sessions(self, blocks: list[int], session: str | None) -> None:
        if session is not None:
            self._sessions.update(dict.fromkeys(blocks, session))
        elif self._sessions:
            for block in blocks:
                self._sessions.pop(block, None)

    def _stored(self, node: Node, place: _Place) -> None:
        medium = place[1]
        covered = self._covered[medium]
        path = [each.node_id for each in self._core.collect_path_info([node])[0]]
        above = next((each for each in reversed(path) if each in covered), None)
        below = path if above is None else path[path.index(above) + 1 :]
        pages = [page for each in below for page in self._pages(each)]
        known = covered.add(node, above, [page.block_hashes[0] for page in pages])
        for page in pages[known:]:
            page.medium, page.session_id = medium, self._sessions.get(page.block_hashes[0])
            if self._core.kv_events.dynamo_format:
                page.mm_routing_spans = mm_routing_spans(page.token_ids, page.block_size, 1)
            self._out.enqueue(page)
        super()._stored(node, place)

    def _removed(self, node: Node, place: _Place) -> None:
        super()._removed(node, place)
        if bare := self._covered[place[1]].remove(node):
            self._out.enqueue(BlockRemoved(bare, place[1]))


def _medium_of(entry: Entry) -> StorageMedium:
    return StorageMedium.CPU if entry.slot is None else StorageMedium.GPU
