"""A scheduler with no model behind it.

Admission, chunking, allocation, checkpoint placement and eviction are SGLang's own code (and ours,
where our hooks apply). Only the clock and the order of steps are the replay's.
"""

import heapq
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder
from sglang.srt.mem_cache.allocation import alloc_token_slots
from sglang.srt.mem_cache.capacity import check_decode_capacity, shares_memory
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.runtime_context import get_exec, get_schedule, mamba_track_grid
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_gdn_cache.replay.pools import Pools
from sglang_gdn_cache.replay.results import Outcome
from sglang_gdn_cache.replay.timing import Timing
from sglang_gdn_cache.replay.trace import Trace, prompt_tokens

_MODEL = SimpleNamespace(
    hf_text_config=None, is_encoder_decoder=False, vocab_size=1 << 31, token_id_vocab_size=1 << 31
)
_RESULT = SimpleNamespace(num_correct_drafts_per_req_cpu=None)


class StockServer:
    _adder_class = PrefillAdder

    def __init__(self, trace: Trace, pools: Pools, cache: Any, timing: Timing) -> None:
        self._trace, self._pools, self._cache, self._timing = trace, pools, cache, timing
        self._waiting: deque[int | Any] = deque()
        self._running: dict[int, Any] = {}
        self._stops: list[tuple[float, int]] = []
        self._chunked: Any = None
        self._full = False
        """Nothing more can be admitted until a request leaves."""
        self._now = 0.0
        self._interval = mamba_track_grid(1)
        self._outcome = Outcome([None] * len(trace))
        fields = dict.fromkeys(SchedulerBatchResultProcessor.__dataclass_fields__)
        fields |= {"tree_cache": cache, "request_retirer": self}
        self._results = SchedulerBatchResultProcessor(**fields)

    def run(self, progress: Callable[[], object]) -> Outcome:
        """`progress` is called once for each request."""
        self._progress = progress
        for index, request in enumerate(self._trace):
            if request.seconds > self._now:
                self._admit()
                self._decode_until(request.seconds)
                self._now = request.seconds
            if request.prompt_len + request.output_len <= self._pools.max_request_tokens:
                self._waiting.append(index)
            else:
                progress()
        self._admit()
        self._decode_until(float("inf"))
        return self._outcome

    def release(self, req: Any, *, checkpoint: bool) -> None:
        release_kv_cache(req, self._cache, checkpoint=checkpoint)
        self._running.pop(int(req.rid), None)
        self._full = False

    def _admitted(self, req: Any) -> None:
        self._outcome.cached[int(req.rid)] = req.prefix_len
        self._progress()

    def _launch(self, batch: Any) -> None:
        """The forward of `batch` would start here."""

    def _processing(self) -> AbstractContextManager[None]:
        """Surrounds the processing of the oldest launched batch's result."""
        return nullcontext()

    def _skipped(self, req: Any, steps: int) -> None:
        """`req` has jumped over this many decode steps."""

    def _batch(self, reqs: list[Any], chunked: Any = None) -> Any:
        pools = self._pools
        return ScheduleBatch.init_new(
            reqs,
            pools.requests,
            pools.allocator,
            self._cache,
            _MODEL,
            SpeculativeAlgorithm.NONE,
            chunked_req=chunked,
        )

    def _head(self) -> Any:
        """The first waiting request. Its tokens are made only now, to keep a long queue small."""
        if isinstance(index := self._waiting[0], int):
            params = SamplingParams(max_new_tokens=max(1, self._trace[index].output_len))
            params.normalize(None)
            self._waiting[0] = Req(str(index), "", prompt_tokens(self._trace, index), params)
        return self._waiting[0]

    def _admit(self) -> None:
        """Prefill all that fits. As in SGLang, a batch is built before the last one's result."""
        last = None
        while last or self._chunked or (self._waiting and not self._full):
            if self._chunked and self._chunked.extend_end > self._chunked.prefix_len:
                checkpoint_kv_cache(self._chunked, self._cache)
            overlaps = get_schedule().launches_before_result
            batch = self._next_prefill() if overlaps or not last else None
            if last:
                with self._processing():
                    self._finish_prefill(last)
            elif not batch:
                if self._running:
                    return
                self._refuse()
            last = batch

    def _refuse(self) -> None:
        """Drop the request that does not fit although nothing else runs."""
        req, self._chunked = self._chunked, None
        if req:
            self.release(req, checkpoint=False)
        else:
            req = self._waiting.popleft()
        self._outcome.cached[int(req.rid)] = None
        self._full = False

    def _chunk_tokens(self) -> int:
        """Chunks that can publish nothing only take KV, so several are replayed as one."""
        size, req = int(get_schedule().chunked_prefill_size), self._chunked
        if not req or get_exec().mamba.hybrid_cache_checkpoints_level >= 3:
            return size
        end = len(req.full_untruncated_fill_ids)
        if (req.mamba_branching_seqlen or 0) > req.prefix_len:
            end = req.mamba_branching_seqlen
        return int(max(1, (end - req.prefix_len - 1) // size) * size)

    def _next_prefill(self) -> Any:
        if not self._chunked and (self._full or not self._waiting):
            return None
        schedule, allocator = get_schedule(), self._pools.allocator
        adder = self._adder_class(
            1,
            self._cache,
            allocator,
            ScheduleBatch(reqs=list(self._running.values())),
            1.0,
            schedule.max_prefill_tokens,
            self._chunk_tokens(),
        )
        if self._chunked:
            self._chunked.init_next_round_input()
            self._chunked = adder.add_chunked_req(self._chunked)
        defer_slot = adder.memory_budget.has_state_slots or shares_memory(allocator)
        passed_over = []
        while self._waiting and adder.budget_state() != AddReqResult.OTHER:
            admitted = len(adder.can_run_list)
            if len(self._running) + admitted >= self._pools.max_running:
                self._full = True
                break
            req = self._head()
            req.init_next_round_input(self._cache, defer_cow_slot=defer_slot)
            verdict = adder.add_one_req(req, self._chunked is not None, None)
            if len(adder.can_run_list) > admitted:
                self._waiting.popleft()
                if not req.retracted_stain:
                    self._admitted(req)
            else:
                req.kv.mamba_cow_src_index, req.kv.mamba_needs_clear = None, False
                release_kv_cache(req, self._cache, checkpoint=False)
                if verdict == AddReqResult.CONTINUE:
                    passed_over.append(self._waiting.popleft())
                elif verdict != AddReqResult.OTHER:
                    self._full = adder.batch_is_full_after_rejection(req)
            if verdict != AddReqResult.CONTINUE:
                break
        self._waiting.extendleft(reversed(passed_over))
        if not adder.can_run_list:
            return None
        self._chunked = self._chunked or adder.new_chunked_req
        batch = self._batch(adder.can_run_list, self._chunked)
        batch.prepare_for_extend()
        self._launch(batch)
        self._running |= {int(r.rid): r for r in batch.reqs if r is not self._chunked}
        return batch

    def _finish_prefill(self, batch: Any) -> None:
        for req in batch.reqs:
            if req is batch.chunked_req:
                continue
            self._emit(req, 1)
            if req.finished():
                self.release(req, checkpoint=True)
            else:
                checkpoint_kv_cache(req, self._cache)
                self._plan_stop(req, self._now + self._timing.prefill_seconds)

    def _emit(self, req: Any, count: int) -> None:
        req.output_ids += array("q", [int(req.rid)]) * count
        req.update_finish_state()

    def _steps_to_stop(self, req: Any) -> int:
        """Between two stops, decoding only takes KV."""
        left = req.sampling_params.max_new_tokens - len(req.output_ids)
        return min(left, self._interval - req.kv.kv_committed_len % self._interval)

    def _plan_stop(self, req: Any, start: float) -> None:
        seconds = start + self._steps_to_stop(req) * self._timing.token_seconds
        heapq.heappush(self._stops, (seconds, int(req.rid)))

    def _decode_until(self, seconds: float) -> None:
        while self._stops and self._stops[0][0] <= seconds:
            self._now, index = heapq.heappop(self._stops)
            self._decode(self._running[index])
            if not self._full:
                self._admit()

    def _decode(self, req: Any) -> None:
        steps = self._steps_to_stop(req)
        if not check_decode_capacity(
            self._cache,
            self._pools.allocator,
            num_tokens=steps,
            requests=[req],
            spec_algorithm=SpeculativeAlgorithm.NONE,
        ):
            self.release(req, checkpoint=False)
            req.reset_for_retract()
            self._waiting.append(req)
            return
        row, start = req.kv.req_pool_idx, req.kv.kv_committed_len
        if skipped := steps - 1:
            tokens = alloc_token_slots(self._cache, skipped)
            self._pools.requests.write((row, slice(start, start + skipped)), tokens)
            req.kv.allocate_decode(skipped)
            req.decode_batch_idx += skipped
            self._emit(req, skipped)
            self._skipped(req, skipped)

        batch = self._batch([req])
        batch.req_pool_indices = batch.req_pool_indices_cpu = torch.tensor([row])
        batch.seq_lens = batch.seq_lens_cpu = batch.orig_seq_lens = torch.tensor([start + skipped])
        batch.prepare_for_decode()
        self._launch(batch)
        with self._processing():
            self._emit(req, 1)
            self._results._handle_finish_state_updated_req(
                req, batch, _RESULT, 0, None, output_emitted=True
            )
        if not req.finished():
            self._plan_stop(req, self._now)
