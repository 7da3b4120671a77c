"""All that the cache knows of a request."""

import zlib
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from sglang_gdn_cache.core.eviction import Visit
from sglang_gdn_cache.core.placement.exact import Boundaries, Place, Point
from sglang_gdn_cache.core.prefix import Namespace, Prefix, fingerprint
from sglang_gdn_cache.core.slots import Slot


class Phase(Enum):
    WAITING = auto()
    """In the queue, for the first time or after a retraction. It holds no slot."""
    PREFILLING = auto()
    DECODING = auto()


class Trace(Struct, frozen=True, gc=False):
    """What is needed to recognise a prefix once its tokens are gone. See `misses.py`."""

    prefix: Prefix
    shelf: int
    ending: int


@dataclass(eq=False, slots=True)
class Save:
    """A checkpoint between reserve and publish."""

    slot: Slot
    place: Place
    trace: Trace | None = None
    """None in decode, where the host learns the tokens only with the result."""


@dataclass(eq=False, slots=True)
class Request:
    # What was asked for.
    name: str
    tokens: array
    """The prompt, and then the reply as far as the host has caught up with it."""
    prompt_length: int
    namespace: Namespace = (None, None)
    is_salted: bool = False
    """Whether the client sent a `cache_salt`, so that all in its namespace is its own."""
    adapter: str | None = None
    last_depth: int = 0
    """Its depth if it runs to its length limit; the last token is never fed back."""
    will_continue: bool = False
    """Whether the next prompt is known to hold all of this reply, as in a streaming session."""
    may_save: bool = True
    """False if its token ids alone do not determine its state."""
    saves_reply: bool = True
    hints: tuple[int, ...] = ()
    ttls: dict[int, int] = field(default_factory=dict)
    """The seconds for which each hint's checkpoint is wanted."""
    logprobs_from: int | None = None
    """Where its prompt's logprobs start. It can reuse nothing past that."""
    boundaries: Boundaries = field(default_factory=Boundaries)

    # What was learned while it waited.
    kv_matched: int = 0
    match_limit: int = 0
    """The most that it may reuse."""
    shared: int = 0
    """Tokens in common with a request that it waited for, or that waits for it."""
    waited_for: list[str] = field(default_factory=list)

    # Its stay in the batch. A retracted request starts another.
    phase: Phase = Phase.WAITING
    prefill_end: int = 0
    points: list[Point] = field(default_factory=list)
    restored: int = 0
    saved: int = 0
    """The depth of the deepest checkpoint on its path, pending ones included."""
    saved_for_hints: int = 0
    """The depth of the deepest checkpoint that it has published, up to its last hint."""
    launched_to: int = 0
    published_to: int = 0
    live: Slot | None = None
    source: Slot | None = None
    """The pinned slot that `live` is to be restored from."""
    pending: list[Save] = field(default_factory=list)

    _visit: Visit | None = None
    _digests: dict[int, int] = field(default_factory=lambda: {0: 0})

    @property
    def visit(self) -> Visit:
        """The request as the eviction policy sees it."""
        if self._visit is None:
            seed = zlib.crc32(repr(self.namespace).encode())
            self._visit = Visit(self.tokens, self.prompt_length, seed)
        self._visit.tokens = self.tokens
        return self._visit

    def begin(self, restored: int, points: list[Point]) -> None:
        self.phase, self.prefill_end, self.points = Phase.PREFILLING, len(self.tokens), points
        self.restored = self.saved = self.launched_to = self.published_to = restored

    def prefix(self, depth: int) -> Prefix:
        """Its first `depth` tokens. Each token is read once, however many prefixes are named."""
        start = max(known for known in self._digests if known <= depth)
        digest = self._digests[depth] = fingerprint(self.tokens, start, depth, self._digests[start])
        return Prefix(self.namespace, depth, digest)

    def begins_with(self, prefix: Prefix) -> None:
        """The tree has matched `prefix`, so its tokens need not be read again."""
        self._digests[prefix.depth] = prefix.digest
