"""SGLang's scheduler and our cache over the hash model, stepped one iteration at a time."""

import logging
import os
import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from sglang.srt.managers import io_struct
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.req_types import FINISH_ABORT

from sglang_gdn_cache.engine.launch import prefill
from sglang_gdn_cache.engine.launch.settings import variable_of
from testbed.modelless import generate_request, scheduler_with
from tests.races import invariants
from tests.races.device import Device
from tests.races.model import DRAFT_TOKENS, WORDS, HashModel
from tests.races.recorder import Recorder
from tests.races.rules import check_order

SIZES = {
    "max_running_requests": 6,
    "max_mamba_cache_size": 24,
    "max_total_tokens": 8192,
    "context_length": 4096,
}
SPECULATION = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": DRAFT_TOKENS}
_SGLANG_CHECKS = (
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE",
    "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK",
)


def slots(count):
    """Flags for a pool in which every slot can be live."""
    return {"max_mamba_cache_size": count, "max_running_requests": count}


def text(length, seed=0):
    return random.Random(seed).choices(range(WORDS), k=length)


@contextmanager
def open_rig(options=None, seed=0, checked=True, cuts=False, **flags):
    """`options` are the cache's and `flags` are SGLang's. A checked rig ends with all checks."""
    flags = SIZES | flags
    model = HashModel(flags["max_total_tokens"] + 128 * flags["max_mamba_cache_size"] + 1024, seed)
    variables = {variable_of(name): str(value) for name, value in (options or {}).items()}
    variables |= dict.fromkeys(_SGLANG_CHECKS if checked else (), "1")
    with ExitStack() as stack:
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.object(prefill, "cuts", lambda _: cuts))
        rig = Rig(stack.enter_context(scheduler_with(model, **flags)), model, checked)
        stack.enter_context(Recorder(rig.scheduler, rig.calls.append).attached())
        yield rig
        rig.drain()
        if checked:
            check_order(rig.calls)
            for order in (0, seed + 1):
                Device(model.truth).run(rig.calls, order)
            rig.check_replies()


class Rig:
    def __init__(self, scheduler, model, checked):
        self.scheduler, self.cache, self.model = scheduler, scheduler.tree_cache, model
        self.core = self.cache.manager
        self.calls, self.reqs, self.seen = [], [], Counter()
        self._checked = checked
        self._in_order, self._executed = Device(model.truth), 0
        self._aborted, self._lengths, self._stalls = set(), {}, 0

    def submit(self, prompt, new_tokens=1, stop_after=None, hints=(), **fields):
        """Queue a request. With `stop_after` its reply ends there, on a stop token."""
        rid = f"request-{len(self.reqs):04}"
        self.model.foresee(
            rid, prompt, (fields.get("cache_salt"), fields.get("lora_id")), new_tokens
        )
        reply = self.model.tokens[rid][len(prompt) :][:new_tokens]
        sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
        if stop_after and stop_after <= new_tokens:
            sampling |= {"ignore_eos": False, "stop_token_ids": [reply[stop_after - 1]]}
            self._lengths[rid] = reply.index(reply[stop_after - 1]) + 1
        if hints:
            sampling["custom_params"] = {"gdn_checkpoints": list(hints)}
        self._send(generate_request(rid, prompt, sampling, **fields))
        self.reqs.append(next(req for req in self.scheduler.waiting_queue if req.rid == rid))
        return self.reqs[-1]

    def ask(self, *arguments, **keywords):
        """Submit a request and run until the server is idle."""
        req = self.submit(*arguments, **keywords)
        self.drain()
        return req

    def report(self, prompt):
        """The tokens of KV matched, the tokens restored, and the reason."""
        req = self.submit(prompt)
        self.run_until(lambda: req.kv.holds_kv)
        report = tuple(req.gdn.report_json().values())
        self.drain()
        return report

    def next_turn(self, req):
        """A prompt that goes on from the whole of `req`'s reply."""
        return [*req.origin_input_ids, *req.output_ids_through_stop, *text(5, len(self.reqs))]

    def step(self, iterations=1):
        for _ in range(iterations):
            launched, turns = self.scheduler.forward_ct, iter([True, False])
            self.scheduler.run_while(turns.__next__)
            stalled = self.scheduler.forward_ct == launched and not self.idle
            self._stalls = self._stalls + 1 if stalled else 0
            assert self._stalls < 4, "requests wait while nothing runs"
            if batch := self.scheduler.last_batch:
                self.seen[batch.forward_mode.name] += 1
            self.check()

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.step()
        raise AssertionError("the requests never finish")

    def drain(self):
        self.run_until(lambda: self.idle)
        self.step()  # SGLang looks for leaks when it finds itself idle.

    @property
    def idle(self):
        return self.scheduler.is_fully_idle()

    def abort(self, req):
        self._aborted.add(req.rid)
        self._send(io_struct.AbortReq(rid=req.rid))

    def retract_one(self):
        """One iteration in which a decode step finds no memory."""
        with mock.patch.multiple(scheduler_module, TEST_RETRACT=True, TEST_RETRACT_INTERVAL=1):
            self.step()

    def retract_all(self, flush=False):
        """With `flush`, this is what a weight update does."""
        self._send(io_struct.PauseGenerationReqInput(mode="retract"))
        if flush:
            assert self.flush()
        self._send(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))

    def flush(self):
        with self._on_schedule_stream():
            flushed = self.scheduler.flush_cache(empty_cache=False)
        self.check()
        return flushed

    def checkpoints(self):
        """The slot id of each checkpoint, with its depth on the tree, shallowest first."""
        entries = self.core.catalog.entries.values()
        depth_of = lambda entry: len(self.cache.path_device_indices(entry.node))  # noqa: E731
        return {
            self.index_of(entry.slot): depth_of(entry) for entry in sorted(entries, key=depth_of)
        }

    def index_of(self, slot):
        return int(self.cache.slots.indices[slot.id])

    def depths(self):
        return list(self.checkpoints().values())

    def check_replies(self):
        for req in self.reqs:
            assert req.finished() or req.rid in self._aborted or req.to_finish, req.rid
            reply = list(req.output_ids_through_stop)
            if req.sampling_params.max_new_tokens:
                assert (
                    reply == self.model.tokens[req.rid][len(req.origin_input_ids) :][: len(reply)]
                )
            if req.rid not in self._aborted:
                assert not isinstance(req.finished_reason or req.to_finish, FINISH_ABORT), req.rid
                assert len(reply) == self.reply_length(req), req.rid

    def reply_length(self, req):
        limit = req.sampling_params.max_new_tokens
        return min(limit, self._lengths.get(req.rid, limit))

    def _on_schedule_stream(self):
        return self.scheduler.device_module.stream(self.scheduler.schedule_stream)

    def _send(self, message):
        with self._on_schedule_stream():
            self.scheduler.process_input_requests([message])
        self.check()

    def check(self):
        if self._checked:
            self._in_order.run_in_order(self.calls[self._executed :])
            self._executed = len(self.calls)
            invariants.check_books(self.scheduler)
            invariants.check_checkpoints(self.cache, self.model.kv, self._in_order.states)
