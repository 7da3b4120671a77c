"""Puts `core.overload`'s gate before SGLang's admission, on a clock that all ranks share."""

import copy
import logging
import math
from dataclasses import dataclass
from functools import cached_property

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_schedule

from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.core.overload import Capacity, Context, Gate
from sglang_gdn_cache.engine.scheduler import backports
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.ranks import Ranks, SharedClock
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams.shapes import MatchParams, Req, TreeCache

# How often a queue of nothing but held requests is looked at, while nothing changes.
_PASS_SECONDS = 0.25
# How often a held request is matched again, in case another has computed its prefix.
_MATCH_SECONDS = 5.0

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Hold:
    hit: int
    since: float
    matched: float
    counted: float
    """The time up to which the metrics have its wait."""
    blank: bool = False
    """Whether its latest match was skipped."""


class Overload:
    def __init__(
        self,
        cache: TreeCache,
        manager: Manager,
        requests: Requests,
        slots: PoolAllocator,
        ranks: Ranks,
        max_hold: float,
    ) -> None:
        self._cache, self._manager, self._requests, self._slots = cache, manager, requests, slots
        self._stats, self._ranks = manager.stats, ranks
        self.clock = SharedClock(ranks)
        # Holding a request back must not be what times it out.
        self.max_hold = min([max_hold, *(seconds / 2 for seconds in _timeouts() if seconds > 0)])
        self._prefilling: dict[Req, Context] = {}
        self._waiting: dict[Req, None] = {}
        """The queued requests that the gate knows of."""
        self._held: dict[Req, _Hold] = {}
        self._held_in_pass = self._unseen = 0
        self._held_priority = self._next_pass = -math.inf
        self._crowded = False
        self._ended_on_hold: float | None = None
        """The time of the latest pass, if the last request that it asked about was held."""

    @cached_property
    def gate(self) -> Gate:
        """Built for the first request: the host tier is there by then, and the pools are empty."""
        gate = Gate(self._capacity(), self.max_hold)
        self._manager.policy.protects = gate.protects
        self._manager.policy.rations = lambda: bool(gate.held)
        return gate

    def begin_pass(self, waiting: int) -> bool:
        """False if this pass over the queue could only hold the same requests back again."""
        self._ranks.next_round()
        self.clock.tick()
        if self._held:
            if waiting == self._held_in_pass and self.clock.now() < self._next_pass:
                return False
            for hold in self._held.values():
                self._count(hold)
            self._count_those_held()
        # SGLang skips some requests without asking, as for an adapter, but never stops at a hold.
        if self._ended_on_hold is not None:
            self.gate.saw_whole_queue(self._ended_on_hold)
            self._ended_on_hold = None
        # Nor may held requests be why others are turned away.
        limit = get_schedule().max_queued_requests
        self._crowded = limit is not None and 2 * waiting > limit
        self._held_in_pass, self._unseen, self._held_priority = 0, waiting, -math.inf
        self.gate.begin_pass()
        return True

    def to_match(self, params: MatchParams) -> MatchParams:
        """A match takes time in the prompt's length, so a held request is spared most of them."""
        hold = None if params.req is None else self._held.get(params.req)
        # Storage would take a blank match for a lost prefix, and fetch it again.
        if hold is None or self._cache.enable_storage:
            return params
        hold.blank = self.clock.last < hold.matched + _MATCH_SECONDS
        if hold.blank:
            params = copy.copy(params)
            params.key = params.key[:0]
        return params

    def yields(self, req: Req) -> bool:
        """Whether a more urgent request is held back, which `req` may not pass."""
        if not self._held_in_pass or _priority_of(req) >= self._held_priority:
            return False
        self.gate.saw_whole_queue(self.clock.now())
        return True

    def holds(self, req: Req) -> bool:
        """Whether `req` is to wait on. If not, it has its true match."""
        if not self.max_hold:
            return False
        context, hold, now = self._context_of(req), self._held.get(req), self.clock.now()
        hit = hold.hit if hold and hold.blank else req.prefix_len + req.host_hit_length
        holds = not (self._crowded or req.retracted_stain) and self.gate.holds(context, hit, now)
        self._ended_on_hold = now if holds else None
        self._unseen -= 1
        if not self._unseen:
            self.gate.saw_whole_queue(now)
        if not holds:
            if hold and hold.blank:
                hold.matched = -math.inf
                req.init_next_round_input(self._cache, defer_cow_slot=True)
            return False
        if hold is None:
            self._held[req] = _Hold(hit, now, now, now)
            self._stats.held_back += 1
            self._stats.held_back_tokens += context.tokens
            self._count_those_held()
        elif not hold.blank:
            hold.hit, hold.matched = hit, now
        backports.drop_state_source(req.kv)
        self._held_in_pass += 1
        self._held_priority, self._next_pass = context.priority, now + _PASS_SECONDS
        return True

    def admitted(self, req: Req) -> None:
        if self.max_hold:
            context = self._prefilling[req] = self._context_of(req)
            self.gate.start(context, req.prefix_len, self.clock.now())
            if (seconds := self._stop_waiting(req, "started")) is not None:
                vars(req)["gdn_report"]["held_seconds"] = round(seconds, 3)

    def processed(self) -> None:
        """A step's result has been processed."""
        if self._prefilling:
            for req in [req for req in self._prefilling if req.output_ids]:
                self.gate.prefilled(self._prefilling.pop(req), self.clock.now())
        if self._waiting:
            # SGLang does not tell the cache of a request that is aborted in the queue.
            for req in [req for req in self._waiting if req.finished()]:
                self.released(req, answered=False)

    def released(self, req: Req, answered: bool) -> None:
        if (context := getattr(req, "gdn_context", None)) is not None:
            self._prefilling.pop(req, None)
            self._stop_waiting(req, "was aborted")
            self.gate.leave(context, self.clock.now(), req.seqlen if answered else None)
            self._next_pass = -math.inf

    def _context_of(self, req: Req) -> Context:
        context: Context | None = getattr(req, "gdn_context", None)
        if context is None:
            arrived = self._ranks.first(req.time_stats.wait_queue_entry_time)
            context = self.gate.arrive(self._requests.of(req).visit, arrived, _priority_of(req))
            vars(req)["gdn_context"] = context
            self._waiting[req] = None
        return context

    def _stop_waiting(self, req: Req, outcome: str) -> float | None:
        """Returns the seconds for which `req` was held, if it was."""
        self._waiting.pop(req, None)
        if (hold := self._held.pop(req, None)) is None:
            return None
        self._count(hold)
        self._count_those_held()
        seconds = hold.counted - hold.since
        if self._ranks.is_first:
            logger.info(
                "GDN cache held request %.80r for %.1f s, until it %s. It had %d prompt tokens, "
                "%d of them cached.",
                *(req.rid, seconds, outcome, len(req.origin_input_ids), hold.hit),
            )
        return seconds

    def _count_those_held(self) -> None:
        oldest = next(iter(self._held.values()), None)
        self._stats.held_back_now = len(self._held)
        self._stats.longest_hold = self.clock.now() - oldest.since if oldest else 0.0

    def _count(self, hold: _Hold) -> None:
        self._stats.held_back_seconds += self.clock.now() - hold.counted
        hold.counted = self.clock.now()

    def _capacity(self) -> Capacity:
        slots = self._slots
        if (controller := self._cache.cache_controller) is not None:
            tiers = slots.kv_tokens, int(self._ranks.first(controller.mem_pool_host.size))
            return Capacity(sum(tiers), doubtful=min(tiers))
        if slots.shares_memory:
            return Capacity(slots.kv_tokens, slots.state_tokens)
        return Capacity(slots.kv_tokens, states=slots.size)


def _timeouts() -> list[float]:
    timeouts = [envs.SGLANG_REQ_WAITING_TIMEOUT.get()]
    if get_disagg().disaggregation_mode == "prefill":
        timeouts.append(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())  # The decode server's.
    return timeouts


def _priority_of(req: Req) -> int:
    schedule = get_schedule()
    if not schedule.enable_priority_scheduling:
        return 0
    return -req.priority if schedule.schedule_low_priority_values_first else req.priority
