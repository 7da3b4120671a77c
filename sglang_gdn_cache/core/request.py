"""The one record that the cache keeps of a request, from its first match until it is gone."""

import math
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from sglang_gdn_cache.core.landmarks import Landmark
from sglang_gdn_cache.core.overload.contexts import Context
from sglang_gdn_cache.core.placement.boundaries import Boundaries
from sglang_gdn_cache.core.placement.exact import Place, Target
from sglang_gdn_cache.core.placement.turns import Turn
from sglang_gdn_cache.core.prefix import WINDOW, Namespace, Prefix, fingerprint, short_name
from sglang_gdn_cache.core.reporting.reasons import Loss, Report
from sglang_gdn_cache.core.slots import Node, Slot, SlotId


class Phase(Enum):
    WAITING = auto()
    """In the queue, for the first time or after a retraction. The request holds no slot."""
    PREFILLING = auto()
    DECODING = auto()


class Match(NamedTuple):
    """What SGLang has found and locked for a request that it admits."""

    depth: int
    slot: SlotId | None = None
    """The checkpoint at `depth`. None at a depth above 0 if the host is loading the state."""
    take_over: bool = False
    """Whether the request is to run in that very slot, since there is no other."""
    on_host: Node | None = None
    """The node at which the request's latest match on the host ended."""
    failed_fetch: Loss | None = None
    """A deeper checkpoint that storage had, but could not bring."""


class Signature(Struct, frozen=True, gc=False):
    """What is needed to recognise a prefix once its tokens are gone. See `evidence.py`."""

    prefix: Prefix
    landmark: Landmark[Turn]


class Endings(Struct, eq=False, gc=False):
    """The names of a request's claims for the next turn, which needs only one of them."""

    names: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Save:
    """A checkpoint between reserve and publish."""

    slot: Slot
    place: Place
    signature: Signature | None = None
    """None in decode, where the host learns the tokens only with the result."""


@dataclass(eq=False, slots=True)
class Request:
    """The engine writes the first group of fields. The others belong to the core."""

    # What the engine knows of the request.
    name: str
    tokens: array
    """The prompt, and then the reply as far as the host has caught up with it."""
    prompt_length: int
    is_salted: bool = False
    """Whether the client sent a `cache_salt`, so that all in its namespace is its own."""
    adapter: str | None = None
    priority: int = 0
    """Higher is more urgent."""
    conversation: int | None = None
    """The name that the client gives all turns of a conversation, if it gives one."""
    last_depth: int = 0
    """The request's depth if it runs to its length limit; the last token is never fed back."""
    will_continue: bool = False
    """Whether the next prompt is known to hold all of this reply, as in a streaming session."""
    may_save: bool = True
    """False if the request's token ids alone do not determine its state."""
    saves_reply: bool = True
    ttls: dict[int, int] = field(default_factory=dict)
    """For each depth that a hint names, the seconds for which its checkpoint is wanted."""
    hints: tuple[int, ...] = ()
    """The keys of `ttls`, in rising order."""
    boundaries: Boundaries = field(default_factory=Boundaries)
    kv_matched: int = 0
    match_limit: int = 0
    """The most tokens that the request may reuse."""
    was_retracted: bool = False
    guess: "Request | None" = None
    """The record of the whole guess, if this request is one of its chunks. See `guesses.py`."""

    # Set by `enter`.
    namespace: Namespace = field(default=(None, None), init=False)
    seed: int = field(default=zlib.crc32(repr((None, None)).encode()), init=False)
    """The namespace as a number, which keeps its fingerprints apart from those of others."""

    # Its place among earlier prompts. See `history.py` and `placement/partings.py`.
    trail: list[Landmark[Turn]] = field(default_factory=list)
    trail_version: int = -1
    landmarks: dict[int, Landmark[Turn]] = field(default_factory=dict)
    """Those that the request has left, by depth."""
    turn: Turn | None = None
    continues: Turn | None = None
    expected: Sequence[Target] = ()
    """Where the next prompt may part, before this one's end."""
    parts_at: int = 0
    """How much of this prompt the next turn is expected to have, at the least."""

    # Its wait for another request's prefill.
    shared: int = 0
    """Tokens in common with a request that this one waited for, or that waits for this one."""
    waited_for: list[str] = field(default_factory=list)

    # Its wait in overload.
    context: Context | None = None
    """The gate's record of the conversation, which outlives the request and its tokens."""
    held_since: float = 0.0
    held_seconds: float | None = None
    held_hit: int = 0
    """The tokens that were cached at `matched_at`, when the held request was last matched."""
    matched_at: float = -math.inf
    match_skipped: bool = False

    # What the eviction policy learned at its admission.
    turns_before: int = 0
    """How many earlier requests this one continues."""
    resumed: int = 0
    """The depth at which the request would restore if nothing were ever evicted."""
    paused: int = 0
    """The ticks for which the prefix at that depth had waited, or 0 if there is none."""
    tick: int = 0
    endings: Endings = field(default_factory=Endings)

    # Its stay in the batch. A retracted request starts another.
    phase: Phase = Phase.WAITING
    prefill_end: int = 0
    targets: list[Target] = field(default_factory=list)
    restored: int = 0
    saved: int = 0
    """The depth of the deepest checkpoint on the request's path, pending ones included."""
    saved_for_hints: int = 0
    """The depth of the deepest checkpoint that the request has saved, up to its last hint."""
    launched_to: int = 0
    published_to: int = 0
    live: Slot | None = None
    source: Slot | None = None
    """The pinned slot that `live` is to be restored from."""
    pending: list[Save] = field(default_factory=list)
    is_aborted: bool = False

    report: Report | None = None
    _is_reported: bool = False
    _digests: dict[int, int] = field(default_factory=lambda: {0: 0})

    def enter(self, extra_key: str | None, salt: str | None) -> None:
        """Put the request in the namespace that these two name in the tree."""
        self.namespace = short_name(extra_key), short_name(salt)
        self.seed = zlib.crc32(repr(self.namespace).encode())
        self.turn, self.trail_version, self.landmarks = None, -1, {}

    def report_json(self) -> dict[str, object]:
        """The `gdn_cache` object of the request's reply. The request must have been admitted."""
        assert self.report is not None
        fields = self.report.as_json()
        if self.held_seconds is not None:
            fields["held_seconds"] = round(self.held_seconds, 3)
        if self.saved_for_hints:
            fields["saved"] = self.saved_for_hints
        return fields

    def take_report(self) -> dict[str, object] | None:
        """Return `report_json` on the first call after the admission, and None on any other."""
        if self._is_reported or self.report is None:
            return None
        self._is_reported = True
        return self.report_json()

    def begin(self, restored: int, targets: list[Target]) -> None:
        """Start a stay in the batch from depth `restored`, with saves wanted at `targets`."""
        self.phase, self.prefill_end, self.targets = Phase.PREFILLING, len(self.tokens), targets
        self.restored = self.saved = self.launched_to = self.published_to = restored

    def prefix(self, depth: int) -> Prefix:
        """Name the first `depth` tokens. Each is read once, however many prefixes are named."""
        start = max(known for known in self._digests if known <= depth)
        digest = self._digests[depth] = fingerprint(self.tokens, start, depth, self._digests[start])
        return Prefix(self.namespace, depth, digest)

    def begins_with(self, prefix: Prefix) -> None:
        """Record that the tree has matched `prefix`, whose tokens then need not be read again."""
        self._digests[prefix.depth] = prefix.digest

    def fingerprint(self, depth: int) -> int:
        """Name a prefix by its depth and last tokens. A collision only blurs the statistics."""
        window = self.tokens[depth - WINDOW if depth > WINDOW else 0 : depth]
        return depth << 32 | zlib.crc32(window, self.seed)
