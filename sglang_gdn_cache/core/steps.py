"""What each row of a step needs: a restore, snapshots, a promotion, or nothing."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.placement.exact import Place, Placement, Target
from sglang_gdn_cache.core.plan import Copy, Fill, Plan, Row, Snapshot, VerifySlot, needs_fill
from sglang_gdn_cache.core.ports import Allocator, Device, Tree
from sglang_gdn_cache.core.reporting.reasons import Skip
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Phase, Request, Save
from sglang_gdn_cache.core.saves import Saves
from sglang_gdn_cache.core.slots import Ledger, Role, Slot, StateError
from sglang_gdn_cache.core.steady import SteadyRows


@dataclass(slots=True)
class _Step:
    number: int
    verifies: bool = False
    fills: list[Fill] = field(default_factory=list)
    sources: list[Slot] = field(default_factory=list)
    """The sources of the restores, which are pinned until the step's result is processed."""
    destination_writer: int = 0
    snapshots: list[Snapshot] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    promotions: list[tuple[Request, Slot]] = field(default_factory=list)
    """Each promoted request, with its replacement slot."""
    verify_saves: dict[Request, Save] = field(default_factory=dict)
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
    saves: Saves
    stats: Stats
    placement: Placement
    draft_tokens: int
    """The most tokens that a verify accepts; 0 without speculation."""
    count: int = 0
    """The number of the latest step."""

    def __post_init__(self) -> None:
        self.unprocessed: deque[_Step] = deque()
        self._steady = SteadyRows(self.ledger)

    def prefill(self, rows: Sequence[Row]) -> None:
        """Prepare a prefill, in which decoding requests may ride along."""
        step = self._begin()
        for position, row in enumerate(rows):
            if row.request.phase is Phase.PREFILLING:
                self._prefill_row(step, position, row)
            elif self.draft_tokens:
                self._verify_row(step, row.request)
            else:
                self._steady.settle(row.request)
                self._decode_row(step, row.request)
        self._run(step)

    def decode(self, requests: Sequence[Request]) -> None:
        step = self._begin()
        if self.draft_tokens:
            self._plan_verify(step, requests)
        else:
            for request in self._steady.decode(requests, step.number):
                self._steady.add(request, wake_after=self._decode_row(step, request))
        self._run(step)

    def jump(self, request: Request, decodes: int) -> None:
        """Advance `request` by decodes in which it saves nothing. Only a replay skips steps so."""
        self._steady.settle(request)
        live = request.live
        assert live is not None and live.depth is not None
        self.ledger.write(live, live.depth + decodes, live.writer)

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
        for request, save in step.verify_saves.items():
            if save in request.pending:
                step.depths_before[request] = self.device.known_depth(request)

    def processed(self) -> None:
        step = self.unprocessed[0]
        self.device.processed(step.number)
        for source in step.sources:
            self.catalog.unpin(source)
        for request in list(step.verify_saves):
            if save := self._settle_verify_save(step, request):
                self.saves.stand_by(request, save)
        self.unprocessed.popleft()

    def abort(self, request: Request) -> None:
        """Plan each further decode of `request`, since one of them may run past its end."""
        self._steady.settle(request)
        request.is_aborted = True

    def finish(self, request: Request, depth: int, overran: bool) -> None:
        """Publish all that a request has saved, and its last state if that is at `depth`."""
        self._steady.settle(request)
        live = request.live
        if self.unprocessed and (step := self.unprocessed[0]).verifies:
            self._settle_verify_save(step, request)
            if live is not None and live.warm and live.writer == step.number:
                self.ledger.learn_depth(live, self.device.known_depth(request))
        self.saves.publish(request, depth)
        if live is None or not live.warm:
            return  # Promoted by its last forward.
        if request.is_aborted and request.saved == depth - 1:
            return
        if not overran and live.depth == depth and depth % self.placement.page == 0:
            self.saves.promote_last_state(request, depth)
        else:
            self.stats.skips[Skip.UNPROMOTABLE] += 1

    def release(self, request: Request) -> None:
        """Give back every slot of a request that leaves the batch."""
        self._steady.settle(request)
        self.saves.cancel(request)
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
        """Queue a step's work, after its allocations, which may move slots or wait for a fence."""
        if step.fills or step.snapshots or step.copies or step.verify_saves:
            plan = Plan(
                step.number,
                tuple(step.fills),
                max((source.writer for source in step.sources), default=0),
                step.destination_writer,
                tuple(step.snapshots),
                tuple(step.copies),
                tuple(
                    VerifySlot(request, save.slot.id) for request, save in step.verify_saves.items()
                ),
            )
            self.device.run(plan)

    def _prefill_row(self, step: _Step, position: int, row: Row) -> None:
        request, start, end = row
        if request.live is None:
            request.live = self.ledger.adopt(self.allocator.adopt_bound(request), Role.LIVE)
        self._advance(step, request, start, end)
        request.launched_to = end
        if not (more := end < request.prefill_end):
            request.phase = Phase.DECODING
        if not request.may_save:
            return
        snapshots, promotion = self.placement.saves(
            request.targets, start, end, request.saved, more
        )
        for target in snapshots:
            if save := self.saves.reserve(request, target):
                self.ledger.write(save.slot, target.depth, step.number)
                step.snapshots.append(Snapshot(position, target.depth, save.slot.id))
        if promotion is None or not (more or end < request.last_depth):
            return
        if end % self.placement.page:
            self.stats.skips[Skip.UNPROMOTABLE] += 1
        elif save := self.saves.reserve(request, promotion):
            step.promotions.append((request, save.slot))
            save.slot = request.live

    def _decode_row(self, step: _Step, request: Request) -> int | None:
        """Plan a decoding row, and return the decodes until its next save, if it has one."""
        depth = self.device.decode_depth(request)
        self._advance(step, request, depth - 1, depth)
        target = self.next_reply_save(request, depth - 1)
        if request.is_aborted and self._runs_past_its_end(request, depth - 1):
            target = Target(depth - 1, Place.REPLY)
        if target is not None and target.depth == depth - 1:
            self._copy(step, request, target)
            target = self.next_reply_save(request, depth)
        if request.is_aborted:
            return 1
        return None if target is None else target.depth + 1 - depth

    def _runs_past_its_end(self, request: Request, depth: int) -> bool:
        """Whether a decode from `depth` reads an aborted reply's last token, and can save first.

        With overlap it does. A prompt that sends the reply back with nothing added must compute
        that token, so it could not restore the state after it.
        """
        can_save = request.may_save and depth > request.prefill_end
        is_last = self.device.known_depth(request) < depth
        return can_save and is_last and depth % self.placement.page == 0

    def next_reply_save(self, request: Request, depth: int) -> Target | None:
        """The first save of a decoding request whose state is at `depth` or deeper."""
        if not request.may_save:
            return None
        start = max(depth, request.prefill_end + 1)
        return self.placement.reply_target(start, request.last_depth, request.will_continue)

    def _copy(self, step: _Step, request: Request, target: Target) -> None:
        save = self.saves.standbys.get(request) if target.place is Place.DECODE else None
        if save is None:
            self.tree.catch_up(request)
            if (save := self.saves.reserve(request, target)) is None:
                return
            if target.place is Place.DECODE:
                self.saves.stand_by(request, save)
        assert request.live is not None
        self.ledger.write(save.slot, target.depth, step.number)
        step.copies.append(Copy(request.live.id, save.slot.id))

    def _plan_verify(self, step: _Step, requests: Sequence[Request]) -> None:
        step.verifies, interval = True, self.placement.reply_interval
        # The host's length lags the device's by the verify still in flight, if there is one.
        reach = self.draft_tokens * len(self.unprocessed)
        for request in requests:
            self._verify_row(step, request)
            known = self.device.known_depth(request)
            boundary = (known + reach) // interval * interval
            if (
                boundary > known
                and request.may_save
                and (save := self.saves.reserve(request, Target(boundary, Place.DECODE)))
            ):
                self.ledger.write(save.slot, None, step.number)
                step.verify_saves[request] = save

    def _verify_row(self, step: _Step, request: Request) -> None:
        assert request.live is not None
        if request.live.warm:
            self.ledger.write(request.live, None, step.number)
        else:
            self._advance(step, request, request.prefill_end, None)

    def _settle_verify_save(self, step: _Step, request: Request) -> Save | None:
        """Learn the depth of a verify's snapshot from its result; free it if none was taken."""
        save = step.verify_saves.pop(request, None)
        if save is None or save not in request.pending:
            return None
        if request not in step.depths_before:
            raise StateError("a verify's result was processed without `before_result`")
        interval = self.placement.reply_interval
        boundary = self.device.known_depth(request) // interval * interval
        if boundary <= step.depths_before[request]:
            self.saves.drop(request, save)
            return None
        self.ledger.learn_depth(save.slot, boundary)
        return save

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
