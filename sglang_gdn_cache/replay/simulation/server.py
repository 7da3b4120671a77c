"""A scheduler with no model behind it.

Admission, chunking, allocation, checkpoint placement and eviction are SGLang's own code (and ours,
where our hooks apply). Only the clock and the order of steps are the replay's.
"""

from array import array
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.schedule_policies.planner import SchedulePlanner
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder
from sglang.srt.mem_cache.capacity import check_decode_capacity, shares_memory
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.runtime_context import get_exec, get_schedule, mamba_track_grid
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_gdn_cache.replay.results import Sent
from sglang_gdn_cache.replay.simulation.loads import ClosedLoop, Load
from sglang_gdn_cache.replay.simulation.pools import Pools

_MODEL: Any = SimpleNamespace(
    hf_text_config=None, is_encoder_decoder=False, vocab_size=1 << 31, token_id_vocab_size=1 << 31
)
_FRONT = 4
_FULL_RANKING_PASSES = 32
_RESULT = SimpleNamespace(num_correct_drafts_per_req_cpu=None)


class _Planner(SchedulePlanner):
    """SGLang's planner, but it seldom matches again the prompts far back in the queue."""

    _passes = 0

    def _compute_prefix_matches(self, waiting: list[Any], leader_key: Any = None) -> Any:
        self._passes += 1
        if self._passes % _FULL_RANKING_PASSES:
            waiting = [r for at, r in enumerate(waiting) if at < _FRONT or r.last_node is None]
        return super()._compute_prefix_matches(waiting, leader_key)


class StockServer:
    _adder_class = PrefillAdder

    def __init__(self, load: Load, pools: Pools, cache: Any) -> None:
        self._load, self._pools, self._cache = load, pools, cache
        self._waiting: deque[Sent | Any] = deque()
        self._running: dict[int, Any] = {}
        self._chunked: Any = None
        self._full = False
        """Whether admission is closed until a request leaves."""
        self._page: int = cache.page_size
        self._interval = mamba_track_grid(self._page)
        # The planner needs every waiting prompt's tokens: too many in an open loop's queue.
        self._planner = isinstance(load, ClosedLoop) and _Planner(
            get_schedule().schedule_policy, cache, cache.cache_controller is not None, False, False
        )
        fields = dict.fromkeys(SchedulerBatchResultProcessor.__dataclass_fields__)
        fields |= {"tree_cache": cache, "request_retirer": self}
        self._results = SchedulerBatchResultProcessor(**fields)

    def submit(self, sent: Sent) -> None:
        if sent.prompt_len + sent.output_len > self._pools.max_request_tokens:
            self._refused(sent)
        else:
            self._waiting.append(self._request(sent) if self._planner else sent)

    @property
    def cache(self) -> Any:
        return self._cache

    def requests(self) -> int:
        return len(self._waiting) + len(self._running)

    def may_admit(self) -> bool:
        return bool(self._waiting) and not self._full

    def decoding(self) -> tuple[int, int]:
        """Return the number of running requests, and of the tokens that they attend to."""
        return len(self._running), sum(r.kv.kv_committed_len for r in self._running.values())

    def release(self, req: Any, *, checkpoint: bool) -> None:
        release_kv_cache(req, self._cache, checkpoint=checkpoint)
        self._running.pop(int(req.rid), None)
        self._full = False
        if req.finished():
            self._load.answered(self._sent(req))

    def _sent(self, req: Any) -> Sent:
        return self._load.sent[int(req.rid)]

    def _admitted(self, req: Any) -> None:
        sent = self._sent(req)
        sent.cached, sent.admitted = req.prefix_len, self._load.now

    def _refused(self, sent: Sent) -> None:
        sent.cached, sent.refused = None, True
        self._load.answered(sent)

    def _launch(self, batch: Any) -> None:
        """A hook for subclasses, called where the forward of `batch` would start."""

    def _processing(self) -> AbstractContextManager[None]:
        """A hook for subclasses, entered while the oldest launched batch's result is processed."""
        return nullcontext()

    def _skipped(self, req: Any, steps: int) -> None:
        """A hook for subclasses, called after `req` has jumped over `steps` decode steps."""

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

    def _request(self, sent: Sent) -> Any:
        params = SamplingParams(max_new_tokens=sent.output_len)
        params.normalize(None)
        req = Req(str(sent.number), "", self._load.prompt(sent), params)
        req.time_stats.wait_queue_entry_time = sent.arrived
        return req

    def _head(self) -> Any:
        """The first waiting request. Its tokens are made only now, to keep a long queue small."""
        if isinstance(self._waiting[0], Sent):
            self._waiting[0] = self._request(self._waiting[0])
        return self._waiting[0]

    def admit(self) -> None:
        """Prefill all that fits. As in SGLang, a batch is built before the last one's result."""
        last = None
        while (last or self._chunked or self.may_admit()) and not self._load.over():
            if self._chunked and self._chunked.extend_end > self._chunked.prefix_len:
                checkpoint_kv_cache(self._chunked, self._cache)
            self._poll_transfers()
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

    def _poll_transfers(self) -> None:
        if self._cache.cache_controller is not None:
            self._cache.check_hicache_events()

    def _refuse(self) -> None:
        """Drop the request that does not fit although nothing else runs."""
        req, self._chunked = self._chunked, None
        if req:
            self.release(req, checkpoint=False)
        else:
            req = self._waiting.popleft()
        self._refused(self._sent(req))
        self._full = False

    def _chunk_tokens(self) -> int:
        """Return the next chunk's size. Chunks that can publish nothing are merged into one."""
        size, req = int(get_schedule().chunked_prefill_size), self._chunked
        if not req or get_exec().mamba.hybrid_cache_checkpoints_level >= 3:
            return size
        end = len(req.full_untruncated_fill_ids)
        if (req.mamba_branching_seqlen or 0) > req.prefix_len:
            end = req.mamba_branching_seqlen
        return int(max(1, (end - req.prefix_len - 1) // size) * size)

    def _next_prefill(self) -> Any:
        self._full = self._full or len(self._running) >= self._pools.max_running
        if not self._chunked and not self.may_admit():
            return None
        if self._planner and not self._full:
            self._waiting = deque(self._planner.calc_priority(self._waiting))
        schedule, allocator = get_schedule(), self._pools.allocator
        adder = self._adder_class(
            self._page,
            self._cache,
            allocator,
            ScheduleBatch(reqs=list(self._running.values())),
            1.0,
            schedule.max_prefill_tokens,
            self._chunk_tokens(),
            waiting_queue_len=len(self._waiting),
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
                if self._planner:
                    self._planner.retire_waiting_members([req])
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
        if self._cache.cache_controller is not None:
            self._cache.ready_to_load_host_cache()
        batch.prepare_for_extend()
        self._launch(batch)
        self._running |= {int(r.rid): r for r in batch.reqs if r is not self._chunked}
        return batch

    def _finish_prefill(self, batch: Any) -> None:
        rows = list(zip(batch.prefix_lens, batch.extend_lens, strict=True))
        steps = -(-max(batch.extend_lens) // get_schedule().chunked_prefill_size)
        seconds = self._load.prefilled(rows, steps)
        for req in batch.reqs:
            if req is batch.chunked_req:
                continue
            if not req.output_ids:
                self._sent(req).first_token = seconds
            self._emit(req, 1)
            if req.finished():
                self.release(req, checkpoint=True)
            else:
                checkpoint_kv_cache(req, self._cache)
                self._load.plan_stop(int(req.rid), self._steps_to_stop(req), first=True)

    def _emit(self, req: Any, count: int) -> None:
        req.output_ids += array("q", [self._load.reply_token(self._sent(req))]) * count
        req.update_finish_state()

    def _steps_to_stop(self, req: Any) -> int:
        """Return the decode steps until `req` may save or ends. Those between only take KV."""
        depth = req.kv.kv_committed_len
        left = req.sampling_params.max_new_tokens - len(req.output_ids)
        to_last_page = left - (depth + left) % self._page
        steps = min(left, self._interval - depth % self._interval)
        return int(min(steps, to_last_page) if to_last_page > 0 else steps)

    def decode(self, number: int) -> None:
        """Advance a running request to the next step at which it may save, or to its end."""
        self._poll_transfers()
        req = self._running[number]
        steps = self._steps_to_stop(req)
        if not check_decode_capacity(
            self._cache,
            self._pools.allocator,
            num_tokens=steps + self._page - 1,
            requests=[req],
            spec_algorithm=SpeculativeAlgorithm.NONE,
        ):
            self.release(req, checkpoint=False)
            req.reset_for_retract()
            self._waiting.append(req)
            return
        row, start = req.kv.req_pool_idx, req.kv.kv_committed_len
        if skipped := steps - 1:
            tokens = self._pools.grow(self._cache, start, skipped)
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
            self._load.plan_stop(number, self._steps_to_stop(req), first=False)
