"""Runs the guesses of --gdn-cache-prefill-ahead in the gaps of the scheduler's loop.

A guess waits here and not in SGLang's queue, so it is no load and keeps no server from being idle.
Only its chunks enter that queue, one at a time, each just before the pass that admits it.
"""

from array import array
from collections import deque
from collections.abc import Callable

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers import io_struct
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.schedule_batch import NextBatchPlan, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.exit_ledger import record_send
from sglang.srt.mem_cache.common import match_kv_cache
from sglang.srt.runtime_context import is_control_broadcast_local
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_gdn_cache.core import Outcome
from sglang_gdn_cache.engine.frontend.next_turn import NextTurn
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.requests import hit_of
from sglang_gdn_cache.engine.seams import uses, writes

_MOST_WAITING, _MOST_STEPS_APART = 64, 8
_ONLY_LOOK = (
    io_struct.GetInternalStateReq,
    io_struct.OpenSessionReqInput,
    io_struct.CloseSessionReqInput,
    io_struct.ProfileReq,
)
"""The control requests that cancel nothing. Routers send some of them all the time."""


class Ahead:
    """Each decision depends only on the inputs and the steps so far, so ranks agree."""

    def __init__(self, scheduler: Scheduler, cache: GdnRadixCache) -> None:
        self._scheduler, self._cache, self._manager = scheduler, cache, cache.manager
        self._guesses: deque[tuple[NextTurn, Req]] = deque()
        """The newest is computed first, since its user is the likeliest to be still there."""
        self._chunk: Req | None = None
        """The latest chunk, until the scheduler has no trace of it."""
        self._held: list[object] = []
        self._chunks = self._waited = 0
        self._sampling = SamplingParams(max_new_tokens=0, temperature=0)
        self._sampling.normalize(None)

    @property
    def has_work(self) -> bool:
        return bool(self._guesses or self._held)

    def screen(self, inputs: list[object]) -> list[object]:
        """Take the guesses out of `inputs`, and return those that SGLang may handle now.

        A control request ends all guesses. It waits for the forward of a chunk, if one is under
        way, and so do the inputs after it.
        """
        inputs, self._held = self._held + inputs, []
        if self._chunk is not None and self._has_left(self._chunk, inputs):
            self._chunk = None
        passed = []
        for position, each in enumerate(inputs):
            if isinstance(each, NextTurn):
                self._add(each)
                continue
            if isinstance(each, io_struct.AbortReq):
                if each.abort_all:
                    self._cancel()
            elif _is_control(each):
                self._cancel()
                if self._must_wait():
                    self._held = inputs[position:]
                    break
            passed.append(each)
        return passed

    @writes(ScheduleBatch, "prefill_stats", "batch_is_full")
    @uses(Scheduler, "_add_request_to_queue")
    def plan(self, running: ScheduleBatch, prefill: Callable[[], NextBatchPlan]) -> NextBatchPlan:
        """Let SGLang plan its `prefill`, of a chunk if no request needs one."""
        decoding, chunk = bool(self._scheduler.running_reqs), None
        if self._guesses and self._is_free(running):
            most = self._manager.chunk_size(decoding)
            chunk = self._next_chunk(most, len(running.reqs)) if most else None
        if chunk is not None:
            self._scheduler._add_request_to_queue(chunk)
        plan = prefill()
        tokens = 0 if plan.batch_to_run is None else plan.batch_to_run.extend_num_tokens or 0
        self._manager.planned(decoding, tokens, is_chunk=chunk is not None)
        if chunk is None:
            return plan
        if plan.batch_to_run is not None:
            self._chunk = chunk
            plan.batch_to_run.prefill_stats = None  # They are what SGLang's hit rate counts.
            if len(chunk.origin_input_ids) == len(self._guesses[-1][1].origin_input_ids):
                self._guesses.pop()
            return plan
        if not chunk.finished():
            chunk.finish_outside_step(FINISH_ABORT())
            self._scheduler.request_retirer.release(chunk, checkpoint=False)
        plan.running_batch.batch_is_full = False
        self._guesses.pop()
        self._manager.give_up_a_guess(Outcome.NO_ROOM)
        self._cache.report_metrics()
        return plan

    def _add(self, turn: NextTurn) -> None:
        if not self._manager.expects_a_guess(turn.answered):
            return  # Another rank has answered, or a control request has come since.
        tokens, page = turn.tokens, self._cache.config.page
        end = self._cache.requests.markers.find(tokens).last_message or 0
        if not page <= end < self._scheduler.max_req_input_len:
            return
        guess = self._req(turn, tokens[: end // page * page])  # Later stages still need `turn`.
        self._match(guess)
        if self._manager.guess(self._cache.requests.of(guess), turn.answered):
            self._guesses.append((turn, guess))
        if len(self._guesses) > _MOST_WAITING:
            self._guesses.popleft()
            self._manager.give_up_a_guess(Outcome.NO_TIME)
        self._cache.report_metrics()

    def _cancel(self) -> None:
        self._manager.expect_no_guesses()
        while self._guesses:
            self._guesses.pop()
            self._manager.give_up_a_guess(Outcome.CANCELLED)
        self._cache.report_metrics()

    def _must_wait(self) -> bool:
        """Whether a control request would find a chunk under way, on any rank that runs it now."""
        scheduler, is_busy = self._scheduler, self._chunk is not None
        # Attention ranks step along with another's chunk, and may get the request a little apart.
        if is_control_broadcast_local() and self._waited < _MOST_STEPS_APART:
            only_steps_along = scheduler.is_fully_idle(ignore_idle_batches=True)
            is_busy |= only_steps_along and not scheduler.is_fully_idle()
        waits = any(control_request_all_gather_object(is_busy))
        self._waited = self._waited + 1 if waits else 0
        return waits

    def _is_free(self, running: ScheduleBatch) -> bool:
        scheduler = self._scheduler
        if scheduler.waiting_queue or scheduler.chunked_req or self._chunk:
            return False
        if scheduler.grammar_manager.has_waiting_grammars():
            return False
        rows = scheduler.get_num_allocatable_reqs(len(running.reqs), running_batch=running)
        return running.is_empty() or (rows > 0 and not running.batch_is_full)

    @uses(Scheduler, "_collect_inflight_batches")
    def _has_left(self, chunk: Req, inputs: list[object]) -> bool:
        """Whether the scheduler is as idle as it would be without `chunk`."""
        scheduler = self._scheduler
        if not chunk.finished():
            return False
        for batch in scheduler._collect_inflight_batches():
            if batch is not None and batch.reqs == [chunk]:
                batch.filter_batch()  # SGLang would do so only after it has read the inputs.
        if not (scheduler.enable_hierarchical_cache and self._cache.transfers_in_flight()):
            return True
        has_requests = any(scheduler.request_lists().values())
        return has_requests or any(map(io_struct.tokenized_requests, inputs))

    def _next_chunk(self, most: int, rows: int) -> Req | None:
        """The next chunk of the newest guess, with room made for it. None ends that guess."""
        cache, scheduler, (turn, guess) = self._cache, self._scheduler, self._guesses[-1]
        if scheduler.chunked_prefill_size:  # A mixed step counts its decodes against this.
            most = min(most, scheduler.chunked_prefill_size - rows)
        record, hit = cache.requests.of(guess), self._match(guess)
        end = self._manager.end_of_chunk(record, hit, most)
        if end is not None and self._make_room(guess, hit, end):
            chunk = self._req(turn, turn.tokens[:end])
            cache.requests.of(chunk).guess = record
            return chunk
        self._guesses.pop()
        cache.report_metrics()
        return None

    def _make_room(self, guess: Req, hit: int, end: int) -> bool:
        cache, slots = self._cache, 1 + bool(guess.mamba_host_hit_length)
        tokens = end - guess.prefix_len + cache.page_size
        with cache.match_locked(guess):
            return self._manager.make_room_for_guess(
                cache.requests.of(guess), hit, lambda: cache.slots.lacks(tokens, slots)
            )

    def _match(self, guess: Req) -> int:
        """The depth of the deepest checkpoint on the path of `guess`."""
        found = match_kv_cache(guess, self._cache, guess.origin_input_ids)
        hit = hit_of(guess)
        self._cache.requests.of(guess).kv_matched = max(found.full_kv_hit_length, hit)
        return hit

    @uses(Scheduler, "_maybe_namespace_elastic_radix_cache")
    @writes(Req, "finished_output", "logprob_start_len")
    def _req(self, turn: NextTurn, tokens: "array[int]") -> Req:
        """A request that generates nothing, has no metrics, and owes nobody an output."""
        self._chunks += 1
        req = Req(
            f"gdn-ahead-{self._chunks}",
            "",
            tokens,
            self._sampling,
            lora_id=turn.lora_id,
            extra_key=turn.extra_key,
            cache_salt=turn.cache_salt,
            vocab_size=self._scheduler.model_config.token_id_vocab_size,
            filler_seed=0,
        )
        self._scheduler._maybe_namespace_elastic_radix_cache(req)
        req.refresh_fill_ids()
        req.logprob_start_len, req.finished_output = -1, True  # type: ignore[assignment]
        record_send(req, "ahead")
        return req


def _is_control(message: object) -> bool:
    if getattr(message, "pp_probe", False):  # The request that it probes for has come before.
        return False
    return not (io_struct.tokenized_requests(message) or isinstance(message, _ONLY_LOOK))
