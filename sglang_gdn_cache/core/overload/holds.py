"""Applies the gate to each pass over SGLang's queue, and counts who was held for how long."""

import logging
import math
from collections.abc import Callable
from enum import Enum, auto

from sglang_gdn_cache.core.config import Config
from sglang_gdn_cache.core.overload.contexts import Context
from sglang_gdn_cache.core.overload.gate import Gate
from sglang_gdn_cache.core.ports import Clock
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Request

# How often a queue of nothing but held requests is looked at, while nothing changes.
_PASS_SECONDS = 0.25
# How often a held request is matched again, in case another has computed its prefix.
_MATCH_SECONDS = 5.0

logger = logging.getLogger(__name__)


class Verdict(Enum):
    """What overload means for a waiting request in one pass over the queue."""

    GO = auto()
    MATCH_AND_GO = auto()
    """The request may start, but its latest match was skipped and must now be made."""
    HOLD = auto()
    """The request waits, and the pass goes on to the next one."""
    END_PASS = auto()
    """A more urgent request is held, which neither this one nor those behind it may pass."""


class Holds:
    """Reading the clock may be a collective, so it is read only where a decision needs it."""

    def __init__(self, gate: Gate, clock: Clock, stats: Stats, config: Config) -> None:
        self._gate, self._clock, self._stats, self._config = gate, clock, stats, config
        self._prefilling: dict[Request, Context] = {}
        self._held: dict[Request, float] = {}
        """The held requests, oldest first, each with the time up to which its wait is counted."""
        self._held_in_pass = self._unseen = 0
        self._held_priority = self._next_pass = -math.inf
        self._crowded = False
        self._ended_on_hold: float | None = None
        """The time of the latest pass, if the last request that it asked about was held."""

    def begin_pass(self, waiting: int) -> bool:
        """Begin a pass over `waiting` requests. False if it would only hold the same ones again."""
        if self._held:
            if waiting == self._held_in_pass and self._clock.now() < self._next_pass:
                return False
            for request, counted in self._held.items():
                self._held[request] = self._count_wait(counted)
            self._count_those_held()
        # SGLang skips some requests without asking, as for an adapter, but never stops at a hold.
        if self._ended_on_hold is not None:
            self._gate.saw_whole_queue(self._ended_on_hold)
            self._ended_on_hold = None
        # Held requests must not fill the queue to where SGLang turns others away.
        limit = self._config.max_queued
        self._crowded = limit is not None and 2 * waiting > limit
        self._held_in_pass, self._unseen, self._held_priority = 0, waiting, -math.inf
        self._gate.begin_pass()
        return True

    def begin_match(self, request: Request) -> bool:
        """Note whether to match `request`. A match is slow, so a held request skips most."""
        is_recent = self._clock.last < request.matched_at + _MATCH_SECONDS
        request.match_skipped = is_recent and request in self._held
        return not request.match_skipped

    def screen(self, request: Request, hit: int, arrived: float) -> Verdict:
        """Decide on a waiting request. `arrived` is the time at which this rank queued it."""
        if self._held_in_pass and request.priority < self._held_priority:
            self._gate.saw_whole_queue(self._clock.now())
            return Verdict.END_PASS
        if not self._config.max_hold:
            return Verdict.GO
        context = request.context or self._gate.arrive(request, self._clock.agree(arrived))
        now, skipped = self._clock.now(), request.match_skipped
        hit = request.held_hit if skipped else hit
        is_exempt = self._crowded or request.was_retracted
        holds = not is_exempt and self._gate.holds(context, hit, now)
        self._ended_on_hold = now if holds else None
        self._unseen -= 1
        if not self._unseen:
            self._gate.saw_whole_queue(now)
        if not holds and skipped:
            request.matched_at = -math.inf
            return Verdict.MATCH_AND_GO
        if not holds:
            return Verdict.GO
        if not skipped:
            request.held_hit, request.matched_at = hit, now
        if request not in self._held:
            self._held[request] = request.held_since = now
            self._stats.held_back += 1
            self._stats.held_back_tokens += context.tokens
            self._count_those_held()
        self._held_in_pass += 1
        self._held_priority, self._next_pass = context.priority, now + _PASS_SECONDS
        return Verdict.HOLD

    def started(self, request: Request, hit: int) -> None:
        """Record that `request` was admitted with `hit` tokens cached, and end its hold."""
        if request.context is not None:
            self._prefilling[request] = request.context
            self._gate.start(request, hit, self._clock.now())
            self._end_hold(request, "started")

    def end_prefills(self, depth_of: Callable[[Request], int]) -> None:
        """Tell the gate of each request that has produced its first token since the last call."""
        if self._prefilling:
            for request in [r for r in self._prefilling if depth_of(r) >= r.prompt_length]:
                self._gate.prefilled(self._prefilling.pop(request), self._clock.now())

    def left(self, request: Request, length: int | None) -> None:
        """Record that `request` has left the queue or the batch, answered if it has a `length`."""
        if request.context is not None:
            self._prefilling.pop(request, None)
            self._end_hold(request, "was aborted")
            self._gate.leave(request.context, self._clock.now(), length)
            self._next_pass = -math.inf

    def _end_hold(self, request: Request, outcome: str) -> None:
        if (counted := self._held.pop(request, None)) is None:
            return
        request.held_seconds = self._count_wait(counted) - request.held_since
        request.match_skipped = False
        self._count_those_held()
        if self._clock.is_first:
            logger.info(
                "GDN cache held request %.80r for %.1f s, until it %s. It had %d prompt tokens, "
                "%d of them cached.",
                *(request.name, request.held_seconds, outcome),
                *(request.prompt_length, request.held_hit),
            )

    def _count_those_held(self) -> None:
        oldest = next(iter(self._held), None)
        self._stats.held_back_now = len(self._held)
        self._stats.longest_hold = self._clock.now() - oldest.held_since if oldest else 0.0

    def _count_wait(self, since: float) -> float:
        """Add the time from `since` until now to the seconds held, and return the present time."""
        now = self._clock.now()
        self._stats.held_back_seconds += now - since
        return now
