"""Standing locks on the checkpoints' states, by which the tree core can drop just one of them."""

from sglang.srt.mem_cache.base_prefix_cache import DecLockRefParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import UnifiedTreeCoreInterface

from sglang_gdn_cache.core import Node


class Guards:
    """The Rust core cannot drop a named inner state, only every unlocked one on a path.

    Locking the others for each drop would take time in the path's length. So each state is locked
    when it enters the tree, and unlocked when it is to leave. These locks leave the KV alone.
    """

    def __init__(self, core: UnifiedTreeCoreInterface) -> None:
        self._core = core
        self.held: dict[Node, DecLockRefParams] = {}
        self.lifted: dict[Node, None] = {}
        """The states that `lift_all` has left open, until `restore`."""

    def clear(self) -> None:
        self.held.clear()
        self.lifted.clear()

    def add(self, node: Node) -> None:
        self.held[node] = self._core.inc_lock_ref(node, (ComponentType.FULL,)).to_dec_params()

    def lift(self, node: Node) -> None:
        """Unlock the state of `node`, which is about to leave."""
        if node in self.held:
            self._core.dec_lock_ref(node, self.held.pop(node))

    def lift_all(self) -> None:
        """Let SGLang see the tree as it would be without guards."""
        for node in list(self.held):
            self.lift(node)
            self.lifted[node] = None

    def restore(self) -> None:
        while self.lifted:
            self.add(self.lifted.popitem()[0])
