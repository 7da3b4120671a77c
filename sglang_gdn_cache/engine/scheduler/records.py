"""What the cache remembers about a request, kept on it as `req.gdn`."""

from dataclasses import dataclass, field
from typing import Any

from sglang_gdn_cache.core.placement import Boundaries, Place, Point
from sglang_gdn_cache.core.slots import Slot
from sglang_gdn_cache.engine.scheduler.evidence import Trace
from sglang_gdn_cache.engine.scheduler.prefixes import Prefix


@dataclass(eq=False, slots=True)
class Save:
    """A checkpoint between reserve and publish."""

    slot: Slot
    place: Place
    step: int
    trace: Trace | None = None
    """None in decode, where the host learns the tokens only with the result."""


@dataclass(eq=False, slots=True)
class Run:
    """One stay of a request in the batch. A retracted request starts another."""

    prompt_length: int
    points: list[Point]
    may_save: bool
    saved: int
    """The depth of the deepest checkpoint on the path, pending ones included."""
    launched_to: int
    published_to: int
    live: Slot | None = None
    source: Slot | None = None
    """The pinned slot that `live` is to be restored from."""
    pending: list[Save] = field(default_factory=list)
    reply_checkpoint: Prefix | None = None
    """The latest checkpoint saved in decode, which the next one supersedes."""


@dataclass(eq=False, slots=True)
class Ticket:
    kv_matched: int = 0
    match_limit: int = 0
    """The most that SGLang lets this request reuse."""
    shared: int = 0
    """Tokens in common with a request that it waited for."""
    waited_for: list[str] = field(default_factory=list)
    boundaries: Boundaries | None = None
    run: Run | None = None


def ticket_of(req: Any) -> Ticket:
    ticket: Ticket | None = getattr(req, "gdn", None)
    if ticket is None:
        ticket = req.gdn = Ticket()
    return ticket
