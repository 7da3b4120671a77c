"""A save in three phases: reserve before a step's launch, freeze after it, and then publish."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.coasting import Coasting
from sglang_gdn_cache.core.misses import Evidence, trace_of
from sglang_gdn_cache.core.placement import Place, Placement, Point
from sglang_gdn_cache.core.plan import Fill, Offer, Plan, Row, Snapshot, needs_fill
from sglang_gdn_cache.core.ports import Allocator, Device, Tree
from sglang_gdn_cache.core.prefix import Prefix
from sglang_gdn_cache.core.reasons import Reason, Skip
from sglang_gdn_cache.core.request import Phase, Request, Save, Trace
from sglang_gdn_cache.core.slots import Ledger, Role, Slot, StateError
from sglang_gdn_cache.core.stats import Stats
from sglang_gdn_cache.core.victims import Victims


class Speculation(NamedTuple):
    draft_tokens: int
    interval: int
    """A verify can snapshot at a multiple of this."""


@dataclass(slots=True)
class _Step:
    number: int
    verifies: bool = False
    fills: list[Fill] = field(default_factory=list)
    sources: list[Slot] = field(default_factory=list)
    """Pinned until the step's result is processed."""
    destination_writer: int = 0
    snapshots: list[Snapshot] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    promotions: list[tuple[Request, Slot]] = field(default_factory=list)
    """Each promoted request, with its replacement slot."""
    decode_saves: list[tuple[Request, Save]] = field(default_factory=list)
    depths_before: dict[Request, int] = field(default_factory=dict)
    """Where a verify began, which the host learns only from the result before it."""


@dataclass(eq=False)
class Steps:
    """For each batch: `prefill` or `decode`, then `launched`, `before_result` and `processed`.

    Results come in launch order, and a launch may come before the previous result.
    """

    tree: Tree
    allocator: Allocator
    device: Device
    ledger: Ledger
    catalog: Catalog
    victims: Victims
    evidence: Evidence
    stats: Stats
    placement: Placement
    speculation: Speculation | None
    count: int = 0
    """The number of the latest step."""

    def __post_init__(self) -> None:
        self.unprocessed: deque[_Step] = deque()
        self._saving: set[Prefix] = set()
        self._coasting = Coasting(self.ledger)

    def prefill(self, rows: Sequence[Row]) -> None:
        """Prepare a prefill, in which decoding requests may ride along."""
        step = self._begin()
        for position, row in enumerate(rows):
            if row.request.phase is Phase.PREFILLING:
                self._prefill_row(step, position, row)
            elif self.speculation:
                self._verify_row(step, row.request)
            else:
                self._coasting.settle(row.request)
                self._decode_row(step, row.request)
        self._run(step)

    def decode(self, requests: Sequence[Request]) -> None:
        step = self._begin()
        if self.speculation:
            self._plan_verify(step, requests, self.speculation)
        else:
            self._plan_decode(step, requests)
        self._run(step)

    def launched(self) -> None:
        step = self.unprocessed[-1]
        self.device.launched(step.number)
        for request, replacement in step.promotions:
            assert request.live is not None
            self.ledger.freeze(request.live, replacement)
            self.catalog.pin(request.live)
            request.live, request.source = replacement, request.live

    def before_result(self) -> None:
        step = self.unprocessed[0]
        for request, _ in step.offers:
            if request.phase is not Phase.WAITING:
                step.depths_before[request] = self.device.known_depth(request)

    def processed(self) -> None:
        step = self.unprocessed[0]
        self.device.processed(step.number)
        for source in step.sources:
            self.catalog.unpin(source)
        for request, save in step.decode_saves:
            if save in request.pending:
                self.publish(request, self.device.known_depth(request))
        self.unprocessed.popleft()

    def publish(self, request: Request, up_to: int) -> None:
        """Publish the pending saves of `request` that lie within its first `up_to` tokens."""
        if request.pending:
            self.tree.catch_up(request)
        for save in list(request.pending):
            if save.slot.depth is None and not self._crossed_boundary(request, save):
                continue
            depth = save.slot.depth
            if depth is not None and depth <= up_to:
                self._forget(request, save)
                self._publish(request, save, depth)

    def promote_last_state(self, request: Request, depth: int) -> None:
        """Publish a finished request's live slot, which needs no replacement."""
        self._coasting.settle(request)
        live = request.live
        if live is None or not live.warm:
            return  # Promoted by its last forward.
        step = self.unprocessed[0] if self.unprocessed else None
        if step is not None and step.verifies and live.writer == step.number:
            self.ledger.learn_depth(live, self.device.known_depth(request))
        if live.depth != depth or depth % self.placement.page:
            self.stats.skips[Skip.UNPROMOTABLE] += 1
            return
        self.victims.worth_saving(request, depth, Place.REPLY)
        self.ledger.freeze(live, None)
        request.live = None
        self._publish(request, Save(live, Place.REPLY, live.writer), depth)

    def release(self, request: Request) -> None:
        """Give back every slot of a request that leaves the batch."""
        self._coasting.settle(request)
        for save in list(request.pending):
            self.stats.skips[Skip.CANCELLED] += 1
            self._forget(request, save)
            self.ledger.release(save.slot)
        if request.source is not None:
            self.catalog.unpin(request.source)
        if request.live is not None:
            self.ledger.release(request.live)
        request.phase, request.live, request.source = Phase.WAITING, None, None

    def _begin(self) -> _Step:
        self.count += 1
        self.unprocessed.append(_Step(self.count))
        return self.unprocessed[-1]

    def _run(self, step: _Step) -> None:
        """Comes last, since an allocation may move slots and a fence delays what follows it."""
        if step.fills or step.snapshots or step.offers:
            plan = Plan(
                step.number,
                tuple(step.fills),
                max((source.writer for source in step.sources), default=0),
                step.destination_writer,
                tuple(step.snapshots),
                tuple(step.offers),
            )
            self.device.run(plan)

    def _prefill_row(self, step: _Step, position: int, row: Row) -> None:
        request, start, end = row
        if request.live is None:
            request.live = self.ledger.adopt(self.allocator.bound_to(request), Role.LIVE)
        self._advance(step, request, start, end)
        request.launched_to = end
        if not (more := end < request.prefill_end):
            request.phase = Phase.DECODING
        if not request.may_save:
            return
        snapshot, promotion = self.placement.saves(request.points, start, end, request.saved, more)
        if snapshot and (save := self._reserve(step, request, snapshot, in_prompt=True)):
            self.ledger.write(save.slot, snapshot.depth, step.number)
            step.snapshots.append(Snapshot(position, snapshot.depth, save.slot.id))
        if promotion and (more or end < request.last_depth):
            self._promote(step, request, promotion, in_prompt=True)

    def _plan_decode(self, step: _Step, requests: Sequence[Request]) -> None:
        page = self.placement.page
        for request in self._coasting.decode(requests, step.number):
            promoted = len(step.promotions)
            depth = self._decode_row(step, request)
            if len(step.promotions) == promoted:
                self._coasting.add(request, wake_after=page - depth % page if page > 1 else None)

    def _decode_row(self, step: _Step, request: Request) -> int:
        depth = self.device.decode_depth(request)
        self._advance(step, request, depth - 1, depth)
        if request.may_save and self.placement.promotes_in_decode(
            depth, request.last_depth, request.may_stop
        ):
            self._promote(step, request, Point(depth, Place.REPLY), in_prompt=False)
        return depth

    def _plan_verify(
        self, step: _Step, requests: Sequence[Request], speculation: Speculation
    ) -> None:
        step.verifies = True
        # The host's length lags the device's by the verify still in flight, if there is one.
        reach = speculation.draft_tokens * len(self.unprocessed)
        for request in requests:
            self._verify_row(step, request)
            known = self.device.known_depth(request)
            boundary = (known + reach) // speculation.interval * speculation.interval
            if (
                boundary > known
                and request.may_save
                and (save := self._reserve(step, request, Point(boundary, Place.REPLY), False))
            ):
                self.ledger.write(save.slot, None, step.number)
                step.offers.append(Offer(request, save.slot.id))

    def _verify_row(self, step: _Step, request: Request) -> None:
        assert request.live is not None
        if request.live.warm:
            self.ledger.write(request.live, None, step.number)
        else:
            self._advance(step, request, request.prefill_end, None)

    def _advance(self, step: _Step, request: Request, start: int, end: int | None) -> None:
        live, source = request.live, request.source
        assert live is not None
        if needs_fill(live, source, start):
            step.fills.append(Fill(request, live.id, None if source is None else source.id))
            step.destination_writer = max(step.destination_writer, live.writer)
            if source is not None:
                step.sources.append(source)  # Its pin now belongs to the step.
                request.source = None
                self.stats.restores += 1
        self.ledger.write(live, end, step.number)

    def _promote(self, step: _Step, request: Request, point: Point, in_prompt: bool) -> None:
        if point.depth % self.placement.page:
            self.stats.skips[Skip.UNPROMOTABLE] += 1
        elif save := self._reserve(step, request, point, in_prompt):
            assert request.live is not None
            step.promotions.append((request, save.slot))
            save.slot = request.live

    def _reserve(self, step: _Step, request: Request, point: Point, in_prompt: bool) -> Save | None:
        if point.depth > request.prompt_length and not request.saves_reply:
            return None
        trace = trace_of(request, point.depth) if in_prompt else None
        if trace is not None and self.catalog.has(trace.prefix):
            request.saved = point.depth
            return self._skip(Skip.EXISTS, None)
        if trace is not None and trace.prefix in self._saving:
            request.saved = point.depth
            return self._skip(Skip.DUPLICATE, None)
        if not self.victims.worth_saving(request, point.depth, point.place):
            return self._skip(Skip.NOT_WORTH_IT, trace)
        if (slot_id := self.allocator.take()) is None:
            return self._skip(Skip.NO_SLOT, trace)
        save = Save(self.ledger.adopt(slot_id, Role.RESERVED), point.place, step.number, trace)
        request.pending.append(save)
        request.saved = point.depth
        if trace is not None:
            self._saving.add(trace.prefix)
        else:
            step.decode_saves.append((request, save))
        return save

    def _skip(self, cause: Skip, trace: Trace | None) -> Save | None:
        self.stats.skips[cause] += 1
        if trace is not None:
            self.evidence.record(trace, Reason.SAVE_SKIPPED)
        return None

    def _publish(self, request: Request, save: Save, depth: int) -> None:
        self.device.before_publish(save.slot.writer)
        self.catalog.publish(request, save, depth)

    def _crossed_boundary(self, request: Request, save: Save) -> bool:
        """Learn the depth of a verify's snapshot from its result; free it if none was taken."""
        step = self.unprocessed[0]
        if save.step != step.number:
            return False
        if request not in step.depths_before:
            raise StateError("a verify's result was processed without `before_result`")
        assert self.speculation is not None
        interval = self.speculation.interval
        boundary = self.device.known_depth(request) // interval * interval
        if boundary > step.depths_before[request]:
            self.ledger.learn_depth(save.slot, boundary)
            return True
        self._forget(request, save)
        self.ledger.release(save.slot)
        return False

    def _forget(self, request: Request, save: Save) -> None:
        request.pending.remove(save)
        if save.trace is not None:
            self._saving.discard(save.trace.prefix)
