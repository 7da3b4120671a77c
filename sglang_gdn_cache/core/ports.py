"""What the core asks of the outside. `engine/scheduler/` answers for SGLang."""

from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol

from sglang_gdn_cache.core.plan import Plan
from sglang_gdn_cache.core.reporting.reasons import Tier
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node, SlotId


class Tree(Protocol):
    """The radix tree. It reports each state that it lets go to `Manager.freed`."""

    def node_of(self, request: Request) -> Node:
        """The deepest node that `request` has matched or inserted."""

    def catch_up(self, request: Request) -> None:
        """Bring `request.tokens` up to date with its reply."""

    def insert(self, request: Request, depth: int, slot: SlotId) -> Node | None:
        """Insert the first `depth` tokens with a state. None if their node has one already."""

    def insert_kv(self, request: Request, depth: int) -> None:
        """Insert those of the first `depth` tokens that are not on the tree, with no state."""

    def lock_only_kv(self, request: Request) -> None:
        """Narrow the lock that `request` has on its match to the KV. Only a pin keeps a state."""

    def lock(self, node: Node) -> None:
        """Keep the state of `node` from eviction, until `unlock`."""

    def unlock(self, node: Node) -> None: ...

    def is_locked(self, node: Node) -> bool:
        """Whether anything, such as a running request, holds the node's KV."""

    def state_is_locked(self, node: Node) -> bool: ...

    def parent(self, node: Node) -> Node | None: ...

    def children(self, node: Node) -> int: ...

    def lacks_state(self, node: Node) -> bool:
        """Whether `node` has no state on the device. The root needs none."""

    def evict_leaf(self, node: Node) -> Node:
        """Evict an unlocked leaf with its KV and state, and return its parent."""

    def evict_a_state(self) -> None:
        """Evict whichever state the policy chooses, through SGLang's own eviction."""

    def drop_state(self, node: Node, below: Node) -> None:
        """Free the unlocked state of a node with one child. `below` is any of its descendants."""


class Host(Protocol):
    """The tree's lower tier, with a pool for KV and one for states.

    It reports each state that it lets go to `Manager.left_host`.
    """

    @property
    def tokens(self) -> int: ...

    @property
    def slots(self) -> int: ...

    @property
    def agreed_tokens(self) -> int:
        """The first rank's `tokens`."""

    @property
    def free_tokens(self) -> int: ...

    @property
    def free_slots(self) -> int: ...

    @property
    def state_tokens(self) -> float:
        """The KV that takes as many bytes as a state."""

    @property
    def stores(self) -> bool:
        """Whether checkpoints are copied to storage while they are still on the device."""

    @property
    def blocks(self) -> bool:
        """Whether the scheduler itself waits when it frees a node whose copy is under way."""

    def has_state(self, node: Node) -> bool:
        """Whether the host has a state for `node`, which may have left the tree."""

    def is_device_leaf(self, node: Node) -> bool:
        """Whether the KV of `node` is on the device and unlocked, with none there below it."""

    def is_evictable(self, node: Node) -> bool:
        """Whether the KV of `node`, which may have left the tree, is on the device and unlocked."""

    def leaf_after(self, node: Node, leaving: Container[Node]) -> Node | None:
        """The parent of `node`, if it is not in `leaving`, and is a device leaf without those."""

    def tokens_in(self, node: Node) -> int: ...

    def has_copy_at_or_below(self, node: Node) -> bool:
        """Whether the host has the state of `node`, or the KV of one of its children."""

    def is_held(self, node: Node) -> bool:
        """Whether a transfer, or a request about to start, uses the host's copy of `node`."""

    def is_needed(self, node: Node) -> bool:
        """Whether `node` has a state in either tier, a child or a transfer."""

    def uncopied(self, node: Node, span: int = 1) -> int:
        """The KV that the host lacks, in the nodes of the last `span` tokens down to `node`."""

    def store(self, node: Node) -> None:
        """Copy a checkpoint and its path to storage, soon."""

    def copy(self, node: Node, with_kv: bool, with_state: bool) -> None:
        """Queue a copy of what the host lacks of these parts of `node`, which stays evictable."""

    def finish_copies(self) -> None:
        """Order all that follows behind the copies under way."""

    def spare(self, states: Container[Node], kv: Container[Node]) -> None:
        """From now on, keep the copies of whichever nodes these two hold."""

    def move_down(self, node: Node) -> None:
        """Move a device leaf, with its state if it has one."""

    def move_state_down(self, node: Node) -> None: ...

    def drop_device_state(self, node: Node) -> None: ...

    def drop_leaf(self, node: Node) -> None: ...

    def drop_from_host(self, node: Node) -> None:
        """Drop a state, and the KV that is on the host for its sake alone."""

    def drop_bare_leaves(self, tokens: int) -> None:
        """Drop the KV that has no state below it, unless `tokens` are free."""

    def drop_kv_copies(self, tokens: int, spared: Node | None) -> bool:
        """Drop KV that the device has too, until `tokens` are free. False if there is none.

        The path to `spared` stays.
        """

    def drop_a_state_copy(self) -> bool: ...


class Allocator(Protocol):
    """The pool of state slots."""

    @property
    def size(self) -> int:
        """How many slots the pool has."""

    @property
    def kv_tokens(self) -> int:
        """How many tokens of KV the device holds."""

    @property
    def shares_memory(self) -> bool:
        """Whether KV takes room that slots could have."""

    @property
    def state_tokens(self) -> float:
        """A state's price in tokens of KV: by bytes in one memory, by scarcity in two pools."""

    def has_room(self) -> bool: ...

    def has_spare(self, slots: int) -> bool:
        """Whether this many slots are free without a compaction, which waits for the device."""

    def take(self) -> SlotId | None:
        """A free slot, or else that of an evicted checkpoint. It never waits for the device."""

    def adopt_bound(self, request: Request) -> SlotId:
        """Give an id to the slot that SGLang allocated with the request's place in the batch."""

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


class Clock(Protocol):
    """The first rank's time, in seconds. Every rank must make the same calls in the same order."""

    @property
    def is_first(self) -> bool:
        """Whether this is the first rank, which writes the log for all."""

    @property
    def last(self) -> float:
        """The latest result of `now`, which one rank may look at alone."""

    def now(self) -> float: ...

    def agree(self, seconds: float) -> float:
        """The first rank's value of a time that each rank has measured for itself."""


class Block(NamedTuple):
    """A page of KV, as the event stream knows it."""

    hash: int
    event: object
    """SGLang's event for the page, which the core only hands back."""


class Events(Protocol):
    """The KV event stream, which names a checkpoint by the hash of its last block."""

    def last_block(self, node: Node, is_plain: bool) -> int:
        """The hash of the last block of `node`, whose path `is_plain` if it has no salt or key."""

    def path(self, node: Node) -> list[Node]:
        """The nodes from the root down to `node`."""

    def blocks(self, nodes: Sequence[Node]) -> list[Block]: ...

    def checkpoint_stored(self, block: int, tier: Tier) -> None: ...

    def checkpoint_removed(self, block: int, tier: Tier) -> None: ...

    def blocks_stored(self, blocks: Sequence[Block], tier: Tier) -> None: ...

    def blocks_removed(self, hashes: list[int], tier: Tier) -> None: ...
