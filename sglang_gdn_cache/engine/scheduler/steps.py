"""A step's part in the cache: ops and reserve before its launch, freeze after, then publish."""

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import (
    get_serving,
    mamba_track_grid,
    max_speculative_num_draft_tokens,
)

from sglang_gdn_cache.core.ops import Action, Op, op_for
from sglang_gdn_cache.core.placement import Place, Point
from sglang_gdn_cache.core.reasons import Reason, Skip
from sglang_gdn_cache.core.slots import Role, Slot, StateError
from sglang_gdn_cache.engine.scheduler.coasting import Coasting
from sglang_gdn_cache.engine.scheduler.evidence import Trace, trace_of
from sglang_gdn_cache.engine.scheduler.prefixes import Prefix
from sglang_gdn_cache.engine.scheduler.records import Run, Save

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache


@dataclass(slots=True)
class _Step:
    number: int
    verifies: bool
    ops: list[Op] = field(default_factory=list)
    """The rows that do not simply continue."""
    snapshots: dict[int, Slot] = field(default_factory=dict)
    promotions: list[tuple[Run, Slot]] = field(default_factory=list)
    """Each promoted request, with its replacement slot."""
    decode_saves: list[tuple[Any, Run, Save]] = field(default_factory=list)
    depths_before: dict[Run, int] = field(default_factory=dict)
    """Where a verify began, which the host learns only from the result before it."""


class Steps:
    """Call `before_launch`, `after_launch`, `before_result` and `after_result` for each batch.

    Results come in launch order, and a launch may come before the previous result.
    """

    def __init__(self, cache: "GdnRadixCache") -> None:
        self._cache = cache
        self._pool = cache.pool
        self._unprocessed: deque[_Step] = deque()
        self._saving: set[Prefix] = set()
        self._coasting = Coasting()

    def before_launch(self, batch: Any) -> None:
        speculative = not batch.spec_algorithm.is_none()
        decodes = batch.forward_mode.is_decode()
        step = _Step(self._cache.worker.fences.launched + 1, speculative and decodes)
        self._unprocessed.append(step)
        # SGLang would clear a new slot on the forward stream, after our restore had filled it.
        batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = None
        batch.mamba_clear_indices = None
        if step.verifies:
            self._plan_verify(step, batch.reqs)
        elif decodes:
            self._plan_decode(step, batch.reqs)
        else:
            self._plan_prefill(step, batch, speculative)
        # Last, since an allocation may move slots and a fence delays whatever follows it.
        if step.ops:
            self._cache.worker.restore(step.ops)

    def after_launch(self) -> None:
        step = self._unprocessed[-1]
        self._cache.worker.fences.launched = step.number
        for run, replacement in step.promotions:
            assert run.live is not None
            self._pool.freeze(run.live, replacement)
            self._pool.pin(run.live)
            run.live, run.source = replacement, run.live
        for req, _, _ in step.decode_saves:
            req.kv.mamba_next_track_idx = None

    def before_result(self) -> None:
        step = self._unprocessed[0]
        if step.verifies:
            step.depths_before = {run: req.seqlen - 1 for req, run, _ in step.decode_saves}

    def after_result(self) -> None:
        step = self._unprocessed[0]
        self._cache.worker.fences.processed = step.number
        for op in step.ops:
            if op.source is not None:
                self._pool.unpin(op.source)
        for req, run, save in step.decode_saves:
            if save in run.pending:
                self.publish(req, run, req.seqlen - 1)
        self._unprocessed.popleft()

    def publish(self, req: Any, run: Run, up_to: int) -> None:
        """Publish the pending saves of `req` that lie within its first `up_to` tokens."""
        if run.pending:
            req.refresh_fill_ids()
        for save in list(run.pending):
            if save.slot.depth is None and not self._crossed_boundary(req, run, save):
                continue
            depth = save.slot.depth
            if depth is not None and depth <= up_to:
                self._forget(run, save)
                self._cache.checkpoints.publish(req, run, save, depth)

    def promote_last_state(self, req: Any, run: Run, depth: int) -> None:
        """Publish a finished request's live slot, which needs no replacement."""
        self._coasting.settle(req)
        cache, live = self._cache, run.live
        if live is None or not live.warm:
            return  # Promoted by its last forward.
        step = self._unprocessed[0] if self._unprocessed else None
        if step is not None and step.verifies and live.writer == step.number:
            live.depth = req.seqlen - 1
        if live.depth != depth or depth % cache.page_size:
            cache.stats.skips[Skip.UNPROMOTABLE] += 1
            return
        cache.worth_saving(req, depth, Place.REPLY)
        self._pool.freeze(live, None)
        run.live = None
        cache.checkpoints.publish(req, run, Save(live, Place.REPLY, live.writer), depth)

    def release(self, req: Any, run: Run) -> None:
        """Give back every slot of a request that leaves the batch."""
        self._coasting.settle(req)
        for save in list(run.pending):
            self._cache.stats.skips[Skip.CANCELLED] += 1
            self._forget(run, save)
            self._pool.release(save.slot)
        if run.source is not None:
            self._pool.unpin(run.source)
        if run.live is not None:
            self._pool.release(run.live)
        run.live = run.source = None

    def _plan_prefill(self, step: _Step, batch: Any, speculative: bool) -> None:
        for row, req in enumerate(batch.reqs):
            run = req.gdn.run
            if run.launched_to < run.prompt_length:
                start = batch.prefix_lens[row]
                self._prefill_row(step, row, req, start, start + batch.extend_lens[row])
            elif speculative:
                self._verify_row(step, req, run)
            else:
                self._coasting.settle(req)
                self._decode_row(step, req)
        if step.snapshots:
            self._cache.worker.snapshot_in_prefill(batch, step.snapshots)

    def _prefill_row(self, step: _Step, row: int, req: Any, start: int, end: int) -> None:
        run: Run = req.gdn.run
        if run.live is None:
            run.live = self._pool.adopt(req.kv.mamba_pool_idx, Role.LIVE)
        self._advance(step, req, run, start, end)
        run.launched_to = end
        if not run.may_save:
            return
        more = end < run.prompt_length
        snapshot, promotion = self._cache.placement.saves(run.points, start, end, run.saved, more)
        if snapshot and (save := self._reserve(step, req, run, snapshot, in_prompt=True)):
            self._pool.write(save.slot, snapshot.depth, step.number)
            step.snapshots[row] = save.slot
        if promotion and (more or end < _last_depth(req)):
            self._promote(step, req, run, promotion, in_prompt=True)

    def _plan_decode(self, step: _Step, reqs: list[Any]) -> None:
        page = self._cache.page_size
        for req in self._coasting.decode(reqs, step.number):
            run, promoted = req.gdn.run, len(step.promotions)
            self._decode_row(step, req)
            if len(step.promotions) == promoted:
                to_boundary = page - run.live.depth % page if page > 1 else None
                self._coasting.add(req, run.live, wake_after=to_boundary)

    def _decode_row(self, step: _Step, req: Any) -> None:
        run, depth = req.gdn.run, req.kv.kv_committed_len
        self._advance(step, req, run, depth - 1, depth)
        may_stop = not req.sampling_params.ignore_eos
        if run.may_save and self._cache.placement.promotes_in_decode(
            depth, _last_depth(req), may_stop
        ):
            self._promote(step, req, run, Point(depth, Place.REPLY), in_prompt=False)

    def _plan_verify(self, step: _Step, reqs: list[Any]) -> None:
        interval = mamba_track_grid(self._cache.page_size)
        # The host's length lags the device's by the verify still in flight, if there is one.
        reach = max_speculative_num_draft_tokens() * len(self._unprocessed)
        offered = {}
        for req in reqs:
            run = req.gdn.run
            self._verify_row(step, req, run)
            known = req.seqlen - 1
            boundary = Point((known + reach) // interval * interval, Place.REPLY)
            if (
                boundary.depth > known
                and run.may_save
                and (save := self._reserve(step, req, run, boundary, in_prompt=False))
            ):
                self._pool.write(save.slot, None, step.number)
                offered[req] = save.slot
        if offered:
            self._cache.worker.snapshot_in_verify(offered, step.number)

    def _verify_row(self, step: _Step, req: Any, run: Run) -> None:
        assert run.live is not None
        if run.live.warm:
            run.live.depth, run.live.writer = None, step.number
        else:
            self._advance(step, req, run, run.prompt_length, None)

    def _advance(self, step: _Step, req: Any, run: Run, start: int, end: int | None) -> None:
        assert run.live is not None
        op = op_for(req.kv.req_pool_idx, run.live, run.source, start)
        if op.action is not Action.CONTINUE:
            step.ops.append(op)  # The source's pin now belongs to the step.
            req.kv.mamba_pool_idx = run.live.index[0]
            run.source = None
            self._cache.stats.restores += op.action is Action.RESTORE
        self._pool.write(run.live, end, step.number)

    def _promote(self, step: _Step, req: Any, run: Run, point: Point, in_prompt: bool) -> None:
        if point.depth % self._cache.page_size:
            self._cache.stats.skips[Skip.UNPROMOTABLE] += 1
        elif save := self._reserve(step, req, run, point, in_prompt):
            assert run.live is not None
            step.promotions.append((run, save.slot))
            save.slot = run.live

    def _reserve(
        self, step: _Step, req: Any, run: Run, point: Point, in_prompt: bool
    ) -> Save | None:
        cache = self._cache
        if point.depth > len(req.origin_input_ids) and get_serving().strip_thinking_cache:
            return None  # SGLang frees such a reply's KV at its end, even if the tree holds it.
        trace = trace_of(req, point.depth) if in_prompt else None
        if trace is not None and cache.checkpoints.has(trace.prefix):
            run.saved = point.depth
            return self._skip(Skip.EXISTS, None)
        if trace is not None and trace.prefix in self._saving:
            run.saved = point.depth
            return self._skip(Skip.DUPLICATE, None)
        if not cache.worth_saving(req, point.depth, point.place):
            return self._skip(Skip.NOT_WORTH_IT, trace)
        slot = self._pool.reserve()
        if slot is None:
            return self._skip(Skip.NO_SLOT, trace)
        save = Save(slot, point.place, step.number, trace)
        run.pending.append(save)
        run.saved = point.depth
        if trace is not None:
            self._saving.add(trace.prefix)
        else:
            step.decode_saves.append((req, run, save))
        return save

    def _skip(self, cause: Skip, trace: Trace | None) -> Save | None:
        self._cache.stats.skips[cause] += 1
        if trace is not None:
            self._cache.evidence.record(trace, Reason.SAVE_SKIPPED)
        return None

    def _crossed_boundary(self, req: Any, run: Run, save: Save) -> bool:
        """Learn the depth of a verify's snapshot from its result; free it if none was taken."""
        step = self._unprocessed[0]
        if save.step != step.number:
            return False
        if run not in step.depths_before:
            raise StateError("a verify's result was processed without `before_result`")
        interval = mamba_track_grid(self._cache.page_size)
        boundary = (req.seqlen - 1) // interval * interval
        if boundary > step.depths_before[run]:
            save.slot.depth = boundary
            return True
        self._forget(run, save)
        self._pool.release(save.slot)
        return False

    def _forget(self, run: Run, save: Save) -> None:
        run.pending.remove(save)
        if save.trace is not None:
            self._saving.discard(save.trace.prefix)


def _last_depth(req: Any) -> int:
    """The depth of a request that runs to its length limit; its last token is never fed back."""
    return int(len(req.origin_input_ids) + max(req.sampling_params.max_new_tokens - 1, 0))
