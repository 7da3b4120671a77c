"""SGLang's scheduler with real host pools and storage, over a forward that checks its states.

A state is the checksum of the weights and of the tokens that it has seen, kept in the real pool.
"""

import logging
import os
import queue
import time
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from sglang.srt.managers import cache_controller, io_struct

from sglang_gdn_cache.core.reporting.reasons import Tier
from sglang_gdn_cache.engine.launch.settings import variable_of
from sglang_gdn_cache.engine.scheduler import snapshots
from sglang_gdn_cache.engine.scheduler.tiers.cache import TieredCache
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE
from testbed import modelless
from testbed.turns import result_of
from tests.races.rig import text

FLAGS = {
    "max_running_requests": 4,
    "max_mamba_cache_size": 8,
    "max_total_tokens": 2048,
    "context_length": 2048,
    **modelless.HOST_TIER,
}
UNIFIED = {
    "enable_unified_memory": True,
    "hicache_io_backend": "kernel",
    "hicache_mem_layout": "page_first",
}


class BriskQueue(queue.Queue):
    """SGLang's storage threads would take a second to notice each flush and shutdown."""

    def get(self, block=True, timeout=None):
        return super().get(block, timeout and 0.02)


@contextmanager
def open_tiers(eviction="learned", weight=1.0, folder=None, runner=None, **flags):
    """With a `folder`, the host is backed by files in it. `runner` adds to the model runner."""
    flags = FLAGS | flags
    variables = {variable_of("eviction"): eviction, "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "1"}
    if folder is not None:
        flags = {"hicache_storage_prefetch_policy": "wait_complete"} | flags
        flags.setdefault("hicache_storage_backend", "file")
        variables["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(folder)
    tiers, init = Tiers(weight), modelless.ModellessScheduler.init_model_worker

    def with_weights(scheduler):
        init(scheduler)
        worker = scheduler.tp_worker
        vars(worker.model_runner).update(runner or {}, model=tiers.model)
        worker.weight_update_runners = lambda: [("target", worker.model_runner)]

    with ExitStack() as stack:
        logging.disable(logging.ERROR)
        stack.callback(logging.disable, logging.NOTSET)
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.object(cache_controller, "Queue", BriskQueue))
        stack.enter_context(
            mock.patch.object(modelless.ModellessScheduler, "init_model_worker", with_weights)
        )
        tiers.attach(stack.enter_context(modelless.scheduler_with(tiers.forward, **flags)))
        stack.callback(tiers.cache.shutdown)
        yield tiers
        tiers.drain()


class Tiers:
    def __init__(self, weight):
        self.model = torch.nn.Linear(64, 64, bias=False).requires_grad_(False)
        self.model.weight.fill_(weight)
        self.written, self._count = Counter(), 0
        """The tokens and the states that have been copied to the host."""
        self._first_weight, self._kv_weight = {}, {}
        """The weight at each stay's first forward, and the weight that computed each token's KV."""

    def attach(self, scheduler):
        self.scheduler, self.cache = scheduler, scheduler.tree_cache
        self.core, self.has_host = self.cache.manager, isinstance(self.cache, TieredCache)
        self._states = self.cache.token_to_kv_pool_allocator.state.pool.mamba_cache.temporal[0]
        if not self.has_host:
            return
        write = self.cache.cache_controller.write

        def counted(device_indices, extra_pools, **more):
            self.written[KV] += len(device_indices)
            self.written[STATE] += sum(len(each.device_indices) for each in extra_pools or ())
            return write(device_indices, extra_pools=extra_pools, **more)

        self.cache.cache_controller.write = counted

    def submit(self, prompt, new_tokens=1, **fields):
        self._count += 1
        sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
        self.send(modelless.generate_request(str(self._count), prompt, sampling, **fields))
        return self.scheduler.waiting_queue[-1]

    def send(self, message):
        with torch.cpu.stream(self.scheduler.schedule_stream):
            self.scheduler.process_input_requests([message])

    def ask(self, prompt, new_tokens=1, **fields):
        """The report."""
        req = self.submit(prompt, new_tokens, **fields)
        self.drain()
        return req.gdn.report_json()

    def flood(self, prompts, length=500, seed=1000):
        for each in range(prompts):
            self.ask(text(length, seed + each))

    def step(self):
        self.scheduler.run_while(iter([True, False]).__next__)
        self.check()

    def drain(self):
        deadline = time.monotonic() + 120
        while not self.scheduler.is_fully_idle() or self.cache.transfers_in_flight():
            assert time.monotonic() < deadline, "the requests never finish"
            self.step()
            if self.cache.ongoing_backup or self.cache.ongoing_prefetch:
                time.sleep(0.002)
        self.step()  # SGLang checks the tree and the pools when it finds itself idle.

    def flush(self):
        with torch.cpu.stream(self.scheduler.schedule_stream):
            assert self.scheduler.flush_cache(empty_cache=False)

    def update(self, weight, route="disk", succeeds=True, **fields):
        """Change the weights through SGLang's own handler of a route, which is not to flush."""

        def load(*_, **__):
            self.model.weight.fill_(weight)
            return succeeds, ""

        worker, loaders = self.scheduler.tp_worker, mock.Mock()
        loaders.load_rejection.return_value = loaders.end_weight_update.return_value = None
        for name in "disk", "ipc", "tensor":
            setattr(loaders, f"update_weights_from_{name}", load)
        loaders.load_weights_from_distributed = worker.model_runner.check_weights = load
        worker.model_runner.weight_updater = loaders
        worker.deserialize_own_rank = lambda _: []
        request = mock.Mock(
            **{"flush_cache": False, "weight_version": None, "selector": "all"} | fields,
            torch_empty_cache=False,
        )
        name = route if "_" in route else f"update_weights_from_{route}"
        with torch.cpu.stream(self.scheduler.schedule_stream):
            return getattr(self.scheduler.weight_updater, name)(request)

    @contextmanager
    def paused(self, mode):
        self.send(io_struct.PauseGenerationReqInput(mode=mode))
        yield
        self.send(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))

    def tiers(self):
        return Counter(entry.tier for entry in self.core.catalog.entries.values())

    def forward(self, batch, **_):
        table, order = batch.req_to_token_pool, snapshots.order
        slots = table.req_index_to_mamba_index_mapping[batch.req_pool_indices].long()
        slots = self.cache.states._physical(slots).tolist()
        ends = batch.seq_lens_cpu.tolist()
        starts = [end - 1 for end in ends] if batch.forward_mode.is_decode() else batch.prefix_lens
        weight = self.model.weight[0, 0].item()
        for req, slot, start, end in zip(batch.reqs, slots, starts, ends, strict=True):
            row = table.req_to_token[req.kv.req_pool_idx, :end].tolist()
            self._kv_weight.update(dict.fromkeys(row[start:], weight))
            if self._first_weight.setdefault((req.rid, req.retraction_count), weight) == weight:
                assert self._states[slot].flatten()[0] == self._state(req, start), "a wrong state"
                # A host tier moves KV between indices.
                assert self.has_host or {*map(self._kv_weight.get, row)} == {weight}, "old KV"
            self._states[slot] = self._state(req, end)
        for (row, length), slot in zip(order.ends, order.slots, strict=True) if order else ():
            self._states[slot] = self._state(batch.reqs[row], starts[row] + length)
        return result_of(torch.ones(len(ends), dtype=torch.int64))

    def _state(self, req, depth):
        tokens = [*req.origin_input_ids, *[1] * depth][:depth]
        weight = self.model.weight[0, 0].item()
        if self._first_weight[req.rid, req.retraction_count] != weight:
            return -1  # It has run across an update, so its state is that of neither model.
        seen = repr((weight, req.cache_salt, tokens))
        return depth and zlib.crc32(seen.encode()) % (1 << 23) + 1

    def check(self):
        """The catalogue, the policy, the tree and the host's pools tell one story."""
        if not self.has_host:
            return
        entries, checkpoints = self.core.catalog.entries, self.core.policy.checkpoints
        nodes, found = self.cache.tree_core._collect_all_nodes(), {}
        for node in nodes:
            state = node.component_data[STATE]
            if state.value is not None or state.host_value is not None:
                found[node.id] = state.value is None
        assert found == {node: entry.tier is not Tier.DEVICE for node, entry in entries.items()}
        assert found == {node: each.on_host for node, each in checkpoints.items()}
        core = self.cache.tree_core
        for node in nodes:
            state, busy = node.component_data[STATE], node.component_data[KV].lock_ref
            is_copy = state.value is not None and state.host_value is not None
            assert is_copy == (node in core._state_copies) or (is_copy and busy)
            if node in core.evictable_host_leaves and node.id not in found:
                assert node in core.bare_leaves
        assert set(nodes) >= {*core.bare_leaves, *core._state_copies}
        for each in checkpoints.values():
            below = [child.subtree_on_host for child in each.children.values()]
            assert each.subtrees_on_host == sum(below)
            assert each.subtree_on_host == (each.on_host and all(below))
        if not self.cache.enable_storage:
            for kind, pool in (KV, self.cache.host._kv), (STATE, self.cache.host._states):
                values = (node.component_data[kind].host_value for node in nodes)
                held = sum(len(value) for value in values if value is not None)
                assert held + pool.available_size() == pool.size
