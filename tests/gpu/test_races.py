"""Restore's orderings between streams, each against a slow producer, with the engine's fences."""

from types import SimpleNamespace

import pytest
import torch

from sglang_gdn_cache.engine.scheduler.fences import Fences, TransferFences
from sglang_gdn_cache.kernels import Restorer
from tests.kernels.pools import ids

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

SOURCE, DESTINATION, NODE = 1, 2, 3
CHECKPOINT, STALE = 1.0, 2.0
PROCESSED, RUNNING = 1, 2


def dawdle():
    """Hold the current stream for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


class Streams:
    def __init__(self):
        self.pool = torch.zeros(4, 3, 1 << 16, device="cuda")
        self.source, self.destination = self.pool[:, SOURCE], self.pool[:, DESTINATION]
        self.seen = torch.zeros_like(self.source)
        self.restorer = Restorer([self.pool])
        self.rows = ids([SOURCE], "cuda"), ids([DESTINATION], "cuda")
        # Unequal priorities keep the two off one hardware queue, which would order them.
        self.schedule = torch.cuda.Stream(priority=-1)
        self.forward, self.transfer = torch.cuda.Stream(), torch.cuda.Stream()
        self.fences = Fences(self.schedule, self.forward)
        engine = SimpleNamespace(host_to_device_stream=self.transfer)
        self.tier = SimpleNamespace(
            cache_controller=SimpleNamespace(l2_transfer_engine=engine),
            ongoing_load_back={},
        )
        self.transfers = TransferFences(self.tier, self.schedule)
        self.fences.processed, self.fences.launched = PROCESSED, RUNNING

    def reset(self, source):
        self.source.fill_(source)
        self.destination.fill_(STALE)
        self.seen.zero_()
        torch.cuda.synchronize()

    def restore_after(self, stream, slow_work, fenced, source=PROCESSED, destination=PROCESSED):
        with torch.cuda.stream(stream):
            dawdle()
            slow_work()
        with torch.cuda.stream(self.schedule):
            if fenced:
                self.fences.before_copy(source, destination)
                self.transfers.before_fill([NODE])
            self.restorer(*self.rows)
        torch.cuda.synchronize()


def after_the_sources_last_writer(s, fenced):
    s.reset(source=STALE)
    s.restore_after(s.forward, lambda: s.source.fill_(CHECKPOINT), fenced, source=RUNNING)
    return bool((s.destination == CHECKPOINT).all())


def after_the_destinations_last_writer(s, fenced):
    s.reset(source=CHECKPOINT)
    s.restore_after(s.forward, lambda: s.destination.fill_(STALE), fenced, destination=RUNNING)
    return bool((s.destination == CHECKPOINT).all())


def after_the_destinations_write_back_to_the_host(s, fenced):
    s.reset(source=CHECKPOINT)

    def write_back():
        s.seen.copy_(s.destination)
        ack = SimpleNamespace(finish_event=s.transfer.record_event(), node_ids=[NODE])
        s.transfers.state_freed(NODE, [ack])

    s.restore_after(s.transfer, write_back, fenced)
    return bool((s.seen == STALE).all())


def after_the_sources_load_from_the_host(s, fenced):
    s.reset(source=STALE)
    s.tier.ongoing_load_back[NODE] = None
    s.restore_after(s.transfer, lambda: s.source.fill_(CHECKPOINT), fenced)
    return bool((s.destination == CHECKPOINT).all())


def before_the_forward_that_reads_it(s, fenced):
    """Restore before a forward reads the slot, which SGLang's own fence orders."""
    s.reset(source=CHECKPOINT)
    with torch.cuda.stream(s.schedule):
        dawdle()
        s.restorer(*s.rows)
    with torch.cuda.stream(s.forward):
        if fenced:
            s.forward.wait_stream(s.schedule)
        s.seen.copy_(s.destination)
    torch.cuda.synchronize()
    return bool((s.seen == CHECKPOINT).all())


@pytest.mark.parametrize(
    "is_right",
    [
        after_the_sources_last_writer,
        after_the_destinations_last_writer,
        after_the_destinations_write_back_to_the_host,
        after_the_sources_load_from_the_host,
        before_the_forward_that_reads_it,
    ],
)
def test_a_restore_is_right_with_its_fence_and_wrong_without(is_right):
    streams = Streams()
    # A kernel's first launch may wait for the whole device, which would stand in for a fence.
    is_right(streams, fenced=True)
    assert is_right(streams, fenced=True)
    assert not is_right(streams, fenced=False)


def test_a_restore_does_not_wait_for_a_forward_that_uses_neither_slot():
    s = Streams()
    with torch.cuda.stream(s.forward):
        for _ in range(10):
            dawdle()
    with torch.cuda.stream(s.schedule):
        s.fences.before_copy(PROCESSED, PROCESSED)
        s.restorer(*s.rows)
    s.schedule.synchronize()
    assert not s.forward.query()
    torch.cuda.synchronize()
