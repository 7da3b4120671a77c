"""Holds a cold request back while it would displace contexts that are in use."""

import math
import zlib
from array import array
from collections import OrderedDict

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.overload.contexts import Capacity, Context
from sglang_gdn_cache.core.overload.leases import Leases
from sglang_gdn_cache.core.overload.stalls import Stalls
from sglang_gdn_cache.core.ports import Allocator, Host
from sglang_gdn_cache.core.request import Request

# What a request displaces is its uncached tokens, as a part of a typical resident context. Up to
# the first part it is never held, and from there its bound grows to the whole at the second.
_NEVER_HELD, _FULLY_HELD = 1 / 8, 1 / 4
# So few tokens take less room than one state, whatever the size of the contexts.
_NEGLIGIBLE_TOKENS = 512
_MOST_PLACES = 4096
# Contexts grow with every turn, and one that outgrows the memory evicts another whole.
_GROWTH = 1.05
# Doubtful room is counted on for as long as it loses no more than this part of the returns.
_TOLERATED_LOSS = 0.02


def capacity_of(allocator: Allocator, host: Host | None) -> Capacity:
    """The room that the pools have for contexts."""
    if host is not None:
        tiers = allocator.kv_tokens, host.agreed_tokens
        return Capacity(sum(tiers), doubtful=min(tiers))
    if allocator.shares_memory:
        return Capacity(allocator.kv_tokens, allocator.state_tokens)
    return Capacity(allocator.kv_tokens, states=allocator.size)


class Gate:
    """The working set is the running contexts, and the paused ones that have a lease.

    A request `arrive`s once. In each pass over the queue, after `begin_pass`, `holds` is asked
    in the queue's order. One that is let in will `start`, be `prefilled` and `leave`.
    """

    def __init__(self, capacity: Capacity, max_hold: float, history: History) -> None:
        self._capacity, self._max_hold = capacity, max_hold
        self._leases = Leases(history)
        self._stalls = Stalls()
        self._running: dict[Context, None] = {}
        self._running_tokens = 0
        self._prefilling: dict[Context, int] = {}
        """The contexts in prefill, each with the tokens that it computes."""
        self._returned: dict[Context, Context] = {}
        """Waiting requests, with the turn before, whose room is kept until they start."""
        self._seen = 0.0
        """Every request that arrived before this time is known. A busy scheduler looks late."""
        self._first_held = math.inf
        """The earliest arrival that this pass has held. Other cold requests stay behind it."""
        self._places: OrderedDict[int, float] = OrderedDict()
        """When each prompt that was held and has not started first arrived, by its fingerprint."""
        self._retries: dict[Context, None] = {}
        """The held requests that took an earlier place, and so stand too far back in the queue."""
        self._typical_tokens = 0.0
        """The size of the context that the average resident token belongs to."""
        self._looked = True
        """Whether the whole queue has been seen since a held request last started."""
        self._lease_seconds = {False: 0.0, True: 0.0}
        self._lowest_priority = 0
        self._distrusted = capacity.doubtful / 2
        """How much of the capacity is taken not to be there. Each return moves it."""
        self.held: dict[Context, None] = {}
        """The requests that have been held back and not yet started, oldest first."""

    def arrive(self, request: Request, arrived: float) -> Context:
        """Give `request` its context, and end the pause of the context that it continues."""
        self._seen = max(self._seen, arrived)
        grid, previous = self._capacity.grid, self._leases.resume(request, arrived)
        sample = (
            array("q", [request.seed]) + request.tokens[grid - 1 : request.prompt_length : grid]
        )
        context = Context(request.prompt_length, arrived, request.priority, previous is not None)
        context.sample = sample.tobytes()
        context.prompt = zlib.crc32(context.sample) ^ request.fingerprint(request.prompt_length)
        # A client that timed out sends its prompt again, perhaps after a pause of its own.
        if arrived - self._places.get(context.prompt, -math.inf) < 2 * self._max_hold:
            context.arrived, context.is_retry = self._places[context.prompt], True
        request.context = context
        if previous is not None and previous.sample:
            self._returned[context] = previous
        return context

    def begin_pass(self) -> None:
        self._first_held = math.inf

    def saw_whole_queue(self, now: float) -> None:
        self._seen, self._looked = now, True

    def holds(self, context: Context, hit: int, now: float) -> bool:
        """Whether a waiting request, of which `hit` tokens are cached, must wait on."""
        if 2 * hit >= context.tokens:
            return False
        self._learn_from_return(context, lost=True)
        if (
            not self._running
            or now - context.arrived >= self._max_hold
            or context.tokens - hit <= _NEGLIGIBLE_TOKENS
        ):
            return False
        was_held = context in self.held
        residents_first = was_held and (self._returned or not self._looked)
        if not (self._is_behind(context) or residents_first) and (
            not self._lacks_room(context, now) or (was_held and self._is_late(now))
        ):
            return False
        if context.priority > self._lowest_priority or self._has_paid(context, hit, now):
            return False
        self._first_held = min(self._first_held, context.arrived)
        if not was_held:
            self._hold(context)
        return True

    def is_holding(self) -> bool:
        """Whether any request is held back now."""
        return bool(self.held)

    def protects(self, owner: object) -> bool:
        """Whether requests are held back to keep the room of this `Request.context`."""
        if not self.held or not isinstance(owner, Context):
            return False
        return owner in self._returned.values() or (
            self._leases.is_paused(owner)
            and self._seen - owner.paused < self._lease_seconds[owner.returning]
        )

    def start(self, request: Request, hit: int, now: float) -> None:
        context = request.context
        assert context is not None
        context.name = self._leases.name(request)
        self._learn_from_return(context, lost=2 * hit < context.tokens)
        self._looked = self._looked and context not in self.held
        self._stop_waiting(context)
        self._places.pop(context.prompt, None)
        self._running[context] = None
        self._running_tokens += context.tokens
        self._prefilling[context] = max(context.tokens - hit, 0)
        self._stalls.begin(now)

    def prefilled(self, context: Context, now: float) -> None:
        if (tokens := self._prefilling.pop(context, None)) is not None:
            self._stalls.end(now, tokens)

    def leave(self, context: Context, now: float, length: int | None = None) -> None:
        """Record that a request has left. If it was answered, `length` counts prompt and reply."""
        self._stop_waiting(context)
        if context not in self._running:
            return
        self.prefilled(context, now)
        del self._running[context]
        self._running_tokens -= context.tokens
        if length is not None:
            context.tokens = length
            self._leases.pause(context, now)

    def flush(self) -> None:
        self._leases.flush()
        self._returned.clear()

    def _is_behind(self, context: Context) -> bool:
        """Whether another held request goes first: in the queue's order, but for retries."""
        return self._first_held < (context.arrived if context.is_retry else math.inf) or any(
            retry.arrived < context.arrived and retry.priority >= context.priority
            for retry in self._retries
        )

    def _has_paid(self, context: Context, hit: int, now: float) -> bool:
        """Whether a request has waited in proportion to what it would displace."""
        displaced = (context.tokens - hit) / self._typical_tokens
        share = (displaced - _NEVER_HELD) / (_FULLY_HELD - _NEVER_HELD)
        return now - context.arrived >= share * self._max_hold

    def _hold(self, context: Context) -> None:
        self.held[context] = None
        self._places[context.prompt] = context.arrived
        if len(self._places) > _MOST_PLACES:
            self._places.popitem(last=False)
        if context.is_retry:
            self._retries[context] = None
            self.held = dict.fromkeys(sorted(self.held, key=lambda each: each.arrived))

    def _stop_waiting(self, context: Context) -> None:
        self.held.pop(context, None)
        self._retries.pop(context, None)
        self._returned.pop(context, None)

    def _learn_from_return(self, context: Context, lost: bool) -> None:
        previous = self._returned.pop(context, None)
        if previous and context.arrived - previous.paused < self._lease_seconds[previous.returning]:
            change = previous.tokens * (lost - _TOLERATED_LOSS)
            self._distrusted = min(max(self._distrusted + change, 0), self._capacity.doubtful)

    def _lacks_room(self, context: Context, now: float) -> bool:
        """Whether `context` would not fit beside the running and the leased contexts.

        Leases lengthen with what a miss would stall, and shorten as `context` waits.
        """
        patience = 1 - (now - context.arrived) / self._max_hold
        worth = self._stalls.worth(self._running_tokens) * patience
        seconds = self._lease_seconds = self._leases.seconds(self._seen, worth)
        if not any(seconds.values()):
            return False
        paused = [*self._returned.values(), *self._leases.leased(self._seen, seconds)]
        residents = [*self._running, *paused]
        self._lowest_priority = min(resident.priority for resident in residents)
        sizes = [resident.tokens for resident in residents]
        self._typical_tokens = sum(size * size for size in sizes) / sum(sizes)
        tokens = context.tokens + sum(sizes)
        capacity, states = self._capacity, 1 + len(residents)
        if capacity.fits(_GROWTH * tokens + self._distrusted, states):
            return False
        tokens -= capacity.shared_tokens([context, *residents])
        return not capacity.fits(_GROWTH * tokens + self._distrusted, states)

    def _is_late(self, now: float) -> bool:
        """Whether the held requests, prefilled one after another, would overrun a bound."""
        start = now
        for context in self.held:
            if start - context.arrived >= self._max_hold:
                return True
            start += context.tokens * self._stalls.token_seconds
        return False
