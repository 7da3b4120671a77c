"""Turns the changes in the catalog into the events that tell a router of checkpoints."""

from collections import Counter, defaultdict

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.ports import Events
from sglang_gdn_cache.core.reporting.reasons import Tier
from sglang_gdn_cache.core.routing.coverage import Coverage
from sglang_gdn_cache.core.slots import Node

_Address = tuple[int, Tier]
"""What a router knows of a checkpoint: the hash of its last block, and its tier."""


class Announcer:
    """With `restorable_blocks`, it also announces the blocks that lead to each tier's states."""

    def __init__(self, catalog: Catalog, events: Events, restorable_blocks: bool) -> None:
        self._catalog, self._events, self._restorable_blocks = catalog, events, restorable_blocks
        catalog.changed = {}
        self._addresses: dict[Node, _Address] = {}
        # In SGLang's default format, equal tokens under two extra keys have one hash.
        self._copies: Counter[_Address] = Counter()
        self._covered: dict[Tier, Coverage] = defaultdict(Coverage)

    def announce(self) -> None:
        """Send the net change since the last call."""
        catalog = self._catalog
        if not catalog.changed:
            return
        changed, catalog.changed = catalog.changed, {}
        before = {node: self._addresses.pop(node) for node in changed if node in self._addresses}
        entries = filter(None, map(catalog.entries.get, changed))
        # Stores come first, so that what is both left and taken up never seems to be gone.
        for entry in sorted(entries, key=lambda entry: entry.signature.prefix.depth):
            node, tier = entry.node, Tier.HOST if entry.slot is None else Tier.DEVICE
            is_plain = entry.signature.prefix.namespace == (None, None)
            block, earlier = before.get(node) or (self._events.last_block(node, is_plain), None)
            self._addresses[node] = block, tier
            if tier is earlier:
                del before[node]
            else:
                self._stored(node, block, tier)
        for node, address in before.items():
            self._removed(node, *address)

    def _stored(self, node: Node, block: int, tier: Tier) -> None:
        if self._restorable_blocks:
            covered, path = self._covered[tier], self._events.path(node)
            above = next((each for each in reversed(path) if each in covered), None)
            blocks = self._events.blocks(path if above is None else path[path.index(above) + 1 :])
            known = covered.add(node, above, [each.hash for each in blocks])
            self._events.blocks_stored(blocks[known:], tier)
        self._copies[block, tier] += 1
        if self._copies[block, tier] == 1:
            self._events.checkpoint_stored(block, tier)

    def _removed(self, node: Node, block: int, tier: Tier) -> None:
        self._copies[block, tier] -= 1
        if not self._copies[block, tier]:
            del self._copies[block, tier]
            self._events.checkpoint_removed(block, tier)
        if self._restorable_blocks and (bare := self._covered[tier].remove(node)):
            self._events.blocks_removed(bare, tier)
