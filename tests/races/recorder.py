"""Records a scheduler's stream, event, table and copy calls. The same in a rig and in a server."""

import itertools
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from sglang.srt.runtime_context import mamba_track_grid

from sglang_gdn_cache.engine.scheduler import snapshots
from tests.races.calls import (
    Copy,
    Forward,
    HostWait,
    LookUp,
    Record,
    Row,
    Snapshot,
    Wait,
    WriteTable,
)

KERNEL_CHUNK = 64


class _Table(torch.Tensor):
    """A tensor that reports writes to it. What is computed from it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        written = torch.zeros(self.shape, dtype=torch.bool)
        written[key] = True
        self.report(written.nonzero().tolist())

    def zero_(self):
        self[:] = 0
        return self


class Recorder:
    def __init__(self, scheduler, emit):
        self._scheduler, self._emit = scheduler, emit
        self._events = itertools.count(1)
        self._names = {
            scheduler.copy_stream: "readback",
            scheduler.schedule_stream: "schedule",
            scheduler.forward_stream: "forward",
        }

    @contextmanager
    def attached(self):
        model, worker = self._scheduler.model_worker, self._scheduler.tree_cache.states
        table = self._scheduler.req_to_token_pool
        streams = {
            "wait_stream": lambda stream, other: self._wait(stream, self._record(other)),
            "wait_event": lambda stream, event: self._wait(stream, event.number),
        }
        events = {
            "record": lambda event, stream=None: setattr(event, "number", self._record(stream)),
            "wait": lambda event, stream=None: self._wait(stream, event.number),
            "synchronize": lambda event: self._emit(HostWait(event.number)),
        }
        tables = {
            name: self._watched(getattr(table, name), kind)
            for name, kind in (
                ("req_index_to_mamba_index_mapping", "live"),
                ("req_index_to_mamba_ping_pong_track_buffer_mapping", "offer"),
            )
        }
        forward = self._forward(model.forward_batch_generation)
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cpu.Stream, **streams))
            stack.enter_context(mock.patch.multiple(torch.cpu.Event, **events))
            stack.enter_context(mock.patch.multiple(table, **tables))
            stack.enter_context(mock.patch.multiple(model, forward_batch_generation=forward))
            stack.enter_context(mock.patch.multiple(worker, restorer=self._copy(worker.restorer)))
            yield

    def _name(self, stream=None):
        return self._names[stream or torch.cpu.current_stream()]

    def _record(self, stream):
        event = next(self._events)
        self._emit(Record(self._name(stream), event))
        return event

    def _wait(self, stream, event):
        self._emit(Wait(self._name(stream), event))

    def _watched(self, tensor, kind):
        def report(cells):
            slots = {(kind, *cell): int(tensor[tuple(cell)]) for cell in cells}
            self._emit(WriteTable(self._name(), slots))

        table = tensor.as_subclass(_Table)
        table.report = report
        return table

    def _copy(self, restorer):
        def copy(sources, destinations):
            self._emit(
                Copy(
                    self._name(),
                    *(_virtual(self._scheduler.tree_cache, ids) for ids in (sources, destinations)),
                )
            )
            restorer(sources, destinations)

        return copy

    def _forward(self, forward):
        def recorded(batch, **arguments):
            assert batch.mamba_clear_indices is None and batch.mamba_cow_src_indices is None
            rows = []
            self._emit(LookUp(self._name(), rows))
            # As after a CUDA graph, the barrier covers the look-up and not the writes of state.
            looked_up = torch.cpu.Event()
            looked_up.record()
            result = forward(batch, **arguments)
            self._scheduler.model_worker.last_shared_read_runner.shared_read_done_event = looked_up
            rows += rows_of(batch, result)
            self._emit(Forward(self._name(), rows))
            return result

        return recorded


def _virtual(cache, slots):
    """Unified memory moves a slot's bytes. Its virtual id stays, and is what we follow."""
    if cache.slots.shares_memory:
        ids = cache.token_to_kv_pool_allocator.mamba_allocator.ids
        slots = torch.where(slots < 0, slots, ids.physical_to_virtual[slots])
    return slots.tolist()


def _ordered_snapshots(batch):
    """By row, those that the layers are told to take."""
    by_row = defaultdict(list)
    if order := snapshots.order:
        slots = _virtual(batch.tree_cache, order.slots)
        assert set(slots) <= set(batch.mamba_cow_dst_indices.tolist()), "they could be moved"
        for (row, tokens), slot in zip(order.ends, slots, strict=True):
            by_row[row].append(Snapshot(slot, batch.prefix_lens[row] + tokens))
    return by_row


def rows_of(batch, result):
    """What SGLang's kernels do to each row's state, given the batch's device tensors."""
    lengths, table_rows = batch.seq_lens.tolist(), batch.req_pool_indices.tolist()
    slots = batch.req_to_token_pool.get_mamba_indices(batch.req_pool_indices).tolist()
    taken = _ordered_snapshots(batch)
    for i, (req, length, row) in enumerate(zip(batch.reqs, lengths, table_rows, strict=True)):
        start, end = length - 1, length
        tracked = batch.mamba_track_mask is not None and batch.mamba_track_mask[i]
        if batch.forward_mode.is_extend():
            start = batch.prefix_lens[i]
            if tracked:
                chunks, rest = divmod(int(batch.mamba_track_seqlens[i]) - start, KERNEL_CHUNK)
                assert chunks, "the kernels take no snapshot within their first chunk"
                depth = start + chunks * KERNEL_CHUNK if rest else end
                taken[i].append(Snapshot(int(batch.mamba_track_indices[i]), depth))
        elif batch.spec_algorithm.is_none():
            assert batch.mamba_track_mask is None, "a decode graph would keep a snapshot mask"
        else:
            start, end = length, length + int(result.accept_lens[i])
            grid = mamba_track_grid(batch.tree_cache.page_size)
            if start // grid < end // grid and (slot := int(batch.mamba_track_indices[i])):
                cell = ("offer", row, batch.mamba_track_buffer_indices[i])
                taken[i].append(Snapshot(slot, end // grid * grid, cell))
        yield Row(req.rid, ("live", row), slots[i], start, end, tuple(taken[i]))
