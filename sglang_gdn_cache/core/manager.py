"""The door into the core: all that the engine can ask of the cache, or tell it."""

from collections.abc import Iterable, Sequence

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.config import Config
from sglang_gdn_cache.core.eviction import POLICIES
from sglang_gdn_cache.core.eviction.ahead import VictimsAhead
from sglang_gdn_cache.core.eviction.victims import Lacks, Victims
from sglang_gdn_cache.core.guesses import Guesses
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.overload.gate import Gate, capacity_of
from sglang_gdn_cache.core.overload.holds import Holds, Verdict
from sglang_gdn_cache.core.placement.admission import Admission
from sglang_gdn_cache.core.placement.exact import Place, Placement
from sglang_gdn_cache.core.placement.grid import GridPlacement
from sglang_gdn_cache.core.placement.partings import Partings
from sglang_gdn_cache.core.plan import Row
from sglang_gdn_cache.core.ports import Allocator, Clock, Device, Events, Host, Tree
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Outcome
from sglang_gdn_cache.core.reporting.repeats import InReply, Repeats
from sglang_gdn_cache.core.reporting.reports import Reporter
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Match, Phase, Request
from sglang_gdn_cache.core.routing.announcer import Announcer
from sglang_gdn_cache.core.saves import Saves
from sglang_gdn_cache.core.slots import Ledger, Node, Role, SlotId
from sglang_gdn_cache.core.steps import Steps


class Manager:
    """The manager builds the parts of the core, and passes each event to those that it concerns.

    The engine calls its methods and never reads its attributes. Nothing in `core/` calls it.
    """

    ledger: Ledger
    _taken_version: object

    def __init__(
        self,
        config: Config,
        tree: Tree,
        allocator: Allocator,
        device: Device,
        clock: Clock,
        host: Host | None = None,
        events: Events | None = None,
        in_reply: InReply | None = None,
    ) -> None:
        """The pools must be empty. Without `in_reply`, prompts are not searched for repetition."""
        self._config, self._tree, self._allocator = config, tree, allocator
        self._device, self._host, self._events = device, host, events
        self.stats = Stats()
        self.placement = (GridPlacement if config.cuts else Placement).of(config)
        self.repeats = None if in_reply is None else Repeats(in_reply)
        self.history = History()
        self.gate = Gate(capacity_of(allocator, host), config.max_hold, self.history)
        self.holds = Holds(self.gate, clock, self.stats, config)
        self.policy = POLICIES[config.eviction](allocator.state_tokens, self.history)
        self.policy.ranks_kv_apart = host is not None or not allocator.shares_memory
        self.policy.protects, self.policy.rations = self.gate.protects, self.gate.is_holding
        if host is not None:
            self.policy.host_state_tokens = host.tokens / host.slots
        self._start_empty(steps_so_far=0)

    # A request in the queue.

    def begin_pass(self, waiting: int) -> bool:
        """Begin a pass over `waiting` requests. False if it would only hold the same ones again."""
        return self.holds.begin_pass(waiting)

    def begin_match(self, request: Request) -> bool:
        """Begin to match `request` in the tree. False if it is held, and may skip this match."""
        return self.holds.begin_match(request)

    def screen(self, request: Request, hit: int, arrived: float) -> Verdict:
        """Decide whether overload holds back `request`, of which `hit` tokens are cached."""
        return self.holds.screen(request, hit, arrived)

    def wait_for_prefill(self, request: Request, hit: int) -> bool:
        """Have `request` wait for a prefill of a prefix that it shares. False if there is none."""
        return self.admission.wait(request, hit)

    def cut(self, request: Request, start: int, end: int) -> int | None:
        """The depth at which a forward of `request` over [start, end) should stop early, if any."""
        return self.admission.cut(request, start, end)

    def has_borrowed_slots(self) -> bool:
        """Whether a save or a restore will give a slot back within a step or two."""
        return bool(self.saves.borrowed)

    def has_standbys(self) -> bool:
        """Whether a save in mid-reply has a slot that an admission may take away."""
        return bool(self.saves.standbys)

    def give_up_a_standby(self) -> bool:
        """Free the slot of a save in mid-reply. False if there is none."""
        return self.saves.give_up_a_standby()

    # A request from its admission to its release.

    def admit(self, request: Request, match: Match) -> None:
        """Start `request` from its match, whose checkpoint it pins or takes over.

        A first admission also teaches the eviction policy, and writes `request.report`.
        """
        depth, is_first = match.depth, request.guess is None and not request.was_retracted
        if is_first:
            self.victims.admitted(request)
            self.reporter.report(request, match)
        if depth:
            self._tree.lock_only_kv(request)
        request.begin(depth, self.admission.targets(request, depth))
        if is_first:
            self.guesses.admitted(request)
        if match.slot is not None and match.take_over:
            request.live = self.catalog.hit(request, depth, match.slot)
            self.catalog.take_over(request.live)
        elif match.slot is not None:
            request.source = self.catalog.hit(request, depth, match.slot)
            self.catalog.pin(request.source)
        elif depth:
            request.live = self.ledger.adopt_loaded(self._allocator.adopt_bound(request), depth)
            self.stats.restores += 1
        if request.may_save:
            self.admission.leaders[request] = None
        self.holds.started(request, depth)

    def computed(self, request: Request, up_to: int) -> None:
        """Publish the saves within the first `up_to` tokens of a request that goes on."""
        request.published_to = up_to
        if up_to >= request.prefill_end:
            self.admission.leaders.pop(request, None)
        self.saves.publish(request, min(up_to, request.prefill_end))

    def aborted(self, request: Request) -> None:
        """Record that a running request is to end with the next result, although steps follow."""
        self.steps.abort(request)

    def finished(self, request: Request, up_to: int, overran: bool = False) -> None:
        """Publish the first `up_to` tokens of a finished request, with its saves and last state.

        If a verify ran past its end (`overran`), its live state is not that of those tokens.
        """
        if not request.saves_reply:
            up_to = min(up_to, request.prompt_length)
        if request.may_save:
            self._tree.catch_up(request)
            self.steps.finish(request, up_to, overran)
            # KV without a state serves no hit, but shows the next request what it shares.
            if not self.victims.is_extra(request, Place.REPLY):
                self._tree.insert_kv(request, up_to // self.placement.page * self.placement.page)
            if request.guess is not None:
                self.guesses.computed(request)
                return
            self.policy.answered()
            if self._config.guesses:
                self.guesses.answered(request)

    def release(self, request: Request, length: int | None = None) -> None:
        """Give back the slots of a request that has finished, or was aborted or retracted.

        `length` counts the prompt and the reply of one that was answered.
        """
        self.admission.leaders.pop(request, None)
        if request.phase is not Phase.WAITING:
            self.steps.release(request)
        self.holds.left(request, length)

    # A guess at a chat's next turn. Each of its chunks is a request as above.

    def expects_a_guess(self, answered: str) -> bool:
        """Whether a guess may follow the reply to the request of this name."""
        return self.guesses.expects(answered)

    def expect_no_guesses(self) -> None:
        """Let no guess follow the replies so far, since a control request has come."""
        self.guesses.cancel()

    def guess(self, guess: Request, answered: str) -> bool:
        """Record a guess that was expected. False if it is not to be computed."""
        return self.guesses.add(guess, answered)

    def chunk_size(self, decoding: bool) -> int:
        """The most tokens that a chunk may have now, by whether requests decode. 0 is none."""
        return self.guesses.pace.chunk_size(decoding)

    def planned(self, decoding: bool, prefill: int, is_chunk: bool) -> None:
        """Count a step for `chunk_size`: a prefill of this many tokens, unless that is 0."""
        self.guesses.planned(decoding, prefill, is_chunk)

    def end_of_chunk(self, guess: Request, hit: int, most: int) -> int | None:
        """Where a chunk of up to `most` tokens from `hit` on ends. None if the guess is over."""
        return self.guesses.chunk_end(guess, hit, most)

    def make_room_for_guess(self, guess: Request, hit: int, lacks: Lacks) -> bool:
        """Evict what is worth less than `guess`. False, which ends it, if that is not enough."""
        return self.guesses.make_room(guess, hit, lacks)

    def give_up_a_guess(self, outcome: Outcome) -> None:
        """Count a guess that the engine has ended."""
        self.guesses.end(outcome)

    # A step: `prefill` or `decode`, then `launched`, `before_result` and `processed`.

    def prefill(self, rows: Sequence[Row]) -> None:
        """Reserve the saves of a prefill, and queue its restores on the device."""
        self.steps.prefill(rows)

    def decode(self, requests: Sequence[Request]) -> None:
        """Reserve the saves of a decode or a verify, and queue its copies on the device."""
        self.steps.decode(requests)

    def launched(self, is_decode: bool) -> None:
        """Freeze the slots that the launched step promotes. A decode leaves time for upkeep."""
        self.steps.launched()
        if is_decode:
            self.policy.tend()

    def before_result(self) -> None:
        """Note how deep the verified requests are, before SGLang adds the oldest step's tokens."""
        self.steps.before_result()

    def processed(self) -> None:
        """End the pins of the oldest step, whose result SGLang has processed."""
        self.steps.processed()
        if self.guesses.stepping_stone is not None:
            self.guesses.tidy()
        self.holds.end_prefills(self._device.known_depth)

    # The tree.

    def evict(self, lacks: Lacks) -> bool:
        """Evict until neither KV nor a slot is lacking. False if the policy runs out of victims."""
        return self.victims.evict(lacks)

    def freed(self, slot: SlotId) -> Node:
        """Record that the tree has let the state in `slot` go, and return the node that had it."""
        return self.catalog.freed(self.ledger.slots[slot])

    def unlocked(self, node: Node) -> None:
        """Record that a lock on `node` is ending, so that the node may become a victim."""
        self.victims.unlocked(node)

    def leaf_left(self, node: Node, parent: Node) -> None:
        """Record that SGLang has evicted a leaf of its own choosing."""
        self.victims.leaf_left(node, parent)

    def flush(self) -> None:
        """Forget every checkpoint, since the tree and the pools were emptied while nothing ran."""
        self.policy.clear()
        self.gate.flush()
        self._start_empty(self.steps.count)
        if self.repeats is not None:
            self.repeats.clear()

    def weights_changed(self, running: Iterable[Request]) -> None:
        """Evict all that can leave, and stop the saves of the `running`, which mix two models."""
        for request in running:
            request.may_save = False
            self.saves.cancel(request)
        self.admission.leaders.clear()
        if self.repeats is not None:
            self.repeats.clear()
        self.victims.discard_all()

    # The host tier and storage.

    def free_host(self, tokens: int, slots: int) -> None:
        """Evict from the host until this much of it is free, or nothing more can leave."""
        assert isinstance(self.victims, VictimsAhead)
        self.victims.free_host(tokens, slots)

    def write_ahead(self) -> bool:
        """Queue copies to the host of the device's next victims. False if none was due."""
        assert isinstance(self.victims, VictimsAhead)
        return self.victims.write_ahead()

    def fetched(self, request: Request, node: Node, depth: int) -> None:
        """Record that storage has brought a state on the path of `request` to the host."""
        self.catalog.fetched(request, node, depth)

    def loaded(self, node: Node, slot: SlotId) -> None:
        """Record that the host is bringing the state of `node` back into `slot`."""
        self.catalog.loaded(node, slot)

    def left_host(self, node: Node) -> None:
        """Record that the host no longer has a state for `node`."""
        self.catalog.left_host(node)

    # Observers.

    def announce(self) -> None:
        """Tell the `Events` port how the checkpoints have changed since the last call."""
        if self.announcer is not None:
            self.announcer.announce()

    def take_stats(self) -> Stats | None:
        """The counts, or None if no slot's role, hold or guess has changed since the last call."""
        stats = self.stats
        version = self.ledger.changes, stats.held_back, stats.held_back_seconds, self.guesses.ended
        is_new, self._taken_version = version != self._taken_version, version
        return stats if is_new else None

    def slots_in(self, role: Role) -> int:
        """How many slots have `role`. The core does not count the free ones."""
        return self.ledger.held[role]

    def _start_empty(self, steps_so_far: int) -> None:
        """Build the parts that a flush replaces. The others keep what they have learned."""
        tree, allocator, host, config = self._tree, self._allocator, self._host, self._config
        stats, placement, evidence = self.stats, self.placement, Evidence(self.history)
        self._taken_version = None
        self.ledger = Ledger(allocator.give_back)
        choosing = tree, allocator, self.policy, placement.page
        self.victims = Victims(*choosing) if host is None else VictimsAhead(*choosing, host)
        self.catalog = Catalog(tree, self.ledger, self.victims, evidence, stats, host)
        self.reporter = Reporter(tree, self.catalog, placement, evidence, self.repeats, stats)
        self.admission = Admission(placement, Partings(self.history, placement), config.max_waits)
        self.guesses = Guesses(self.history, self.victims, stats, placement.page)
        below = allocator, self._device, self.ledger, self.catalog
        self.saves = Saves(*below, self.victims, evidence, stats)
        self.steps = Steps(
            tree, *below, self.saves, stats, placement, config.draft_tokens, steps_so_far
        )
        self.announcer = None
        if self._events is not None:
            self.announcer = Announcer(self.catalog, self._events, config.restorable_blocks)
