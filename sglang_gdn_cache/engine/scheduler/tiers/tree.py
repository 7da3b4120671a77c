"""The tree port beside a host tier."""

from typing import cast

from sglang_gdn_cache.core.slots import Node
from sglang_gdn_cache.engine.scheduler.tiers.tree_core import TieredTreeCore
from sglang_gdn_cache.engine.scheduler.tree import RadixTree


class TieredTree(RadixTree):
    """Its core shows each node and drops any state, so it needs neither counts nor guards."""

    def children(self, node: Node) -> int:
        return len(cast(TieredTreeCore, self._core).node_by_id(node).children)

    def leaf_left(self, node: Node, parent: Node) -> None:
        pass

    def _inserted(self, node: Node, is_new: bool) -> None:
        pass
