"""What the core asks of the outside. `engine/scheduler/` answers for SGLang."""

from collections.abc import Sequence
from typing import Protocol

from sglang_gdn_cache.core.plan import Plan
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node, SlotId


class Tree(Protocol):
    """The radix tree. It reports each state that it lets go to `Manager.freed`."""

    @property
    def follows_policy(self) -> bool:
        """False with a lower tier, where eviction is a transfer that the tree arranges."""

    def node_of(self, request: Request) -> Node:
        """The deepest node that `request` has matched or inserted."""

    def catch_up(self, request: Request) -> None:
        """Bring `request.tokens` up to date with its reply."""

    def insert(self, request: Request, depth: int, slot: SlotId) -> Node | None:
        """Insert the first `depth` tokens with a state. None if their node has one already."""

    def insert_kv(self, request: Request, depth: int) -> None:
        """Insert those of the first `depth` tokens that are not on the tree, with no state."""

    def lock(self, node: Node) -> None:
        """Keep the state of `node` from eviction, until `unlock`."""

    def unlock(self, node: Node) -> None: ...

    def is_locked(self, node: Node) -> bool:
        """Whether anything, such as a running request, holds the node's KV."""

    def state_is_locked(self, node: Node) -> bool: ...

    def parent(self, node: Node) -> Node | None: ...

    def path(self, node: Node) -> Sequence[tuple[Node, int]]:
        """From below the root down to `node`: each node, and how many children it has."""

    def children(self, node: Node) -> int: ...

    def lacks_state(self, node: Node) -> bool:
        """False for the root, which needs none."""

    def evict_leaf(self, node: Node) -> None: ...

    def evict_a_state(self) -> None: ...

    def drop_states_above(self, node: Node, keep: Sequence[Node]) -> None:
        """Free the states of the unlocked ancestors with one child, except those of `keep`."""


class Allocator(Protocol):
    """The pool of state slots."""

    @property
    def shares_memory(self) -> bool:
        """Whether evicting KV makes room for a slot."""

    @property
    def state_tokens(self) -> float:
        """A state's price in tokens of KV: by bytes in one memory, by scarcity in two pools."""

    def has_room(self) -> bool: ...

    def take(self) -> SlotId | None:
        """A slot, for which a checkpoint is evicted if need be. None if that fails too."""

    def bound_to(self, request: Request) -> SlotId:
        """The slot that came with the request's place in the batch."""

    def give_back(self, slot: SlotId) -> None: ...


class Device(Protocol):
    """Where states are copied. No call waits for it or reads a value from it."""

    def run(self, plan: Plan) -> None:
        """Queue the work of `plan` ahead of its step's forward."""

    def launched(self, step: int) -> None: ...

    def processed(self, step: int) -> None: ...

    def before_publish(self, writer: int) -> None:
        """Order whoever reads a new checkpoint from the tree behind the step that writes it."""

    def decode_depth(self, request: Request) -> int:
        """The depth to which the decode step in preparation will take `request`."""

    def known_depth(self, request: Request) -> int:
        """The depth of `request` by the results processed so far."""
