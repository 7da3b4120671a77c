"""Ordering between the schedule stream and the streams that also touch slots."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from torch import Event, Stream

# The GPU's race tests use this module on hosts that have no SGLang.
if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheAck
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

Enter = Callable[[Stream], AbstractContextManager[object]]


class Fences:
    """Makes the schedule stream wait, on the device, for a step that may still be running.

    At most one step is unprocessed when the next is prepared, so waiting for the forward
    stream waits for exactly that forward, and a step that needs no fence records no event.
    Without overlap there is one stream, and no fence.
    """

    def __init__(
        self,
        schedule_stream: Stream | None = None,
        forward_stream: Stream | None = None,
        slots_move: bool = False,
    ) -> None:
        self._schedule, self._forward = schedule_stream, forward_stream
        self._slots_move = slots_move
        self.launched = 0
        self.processed = 0

    def on_schedule_stream(self, enter: Enter) -> AbstractContextManager[object]:
        """The context in which a step is prepared. SGLang's loop is on that stream already."""
        return nullcontext()

    def before_copy(self, source_writer: int, destination_writer: int) -> None:
        """Order a restore behind the last users of its sources and destinations."""
        # Unified memory may hand out bytes that the running forward knows under another id.
        self.behind(self.launched if self._slots_move else max(source_writer, destination_writer))

    def behind(self, step: int) -> None:
        if step > self.processed and self._schedule is not None and self._forward is not None:
            self._schedule.wait_stream(self._forward)

    def ahead_of_forward(self, enter: Enter) -> AbstractContextManager[object]:
        """A context whose work runs between two forwards, so that neither waits for the host."""
        if self._schedule is None or self._forward is None:
            return nullcontext()
        self._forward.wait_stream(self._schedule)  # The launch that follows waits so too.
        return enter(self._forward)


class PipelineFences(Fences):
    """A pipeline stage launches from its forward stream, with several steps unprocessed.

    A fence then waits for them all, as the forward that follows it does anyway.
    """

    @contextmanager
    def on_schedule_stream(self, enter: Enter) -> Iterator[None]:
        """Switch to the schedule stream, which owns the pools' free lists, and then wait for it."""
        assert self._schedule is not None and self._forward is not None
        with enter(self._schedule):
            yield
        self._forward.wait_stream(self._schedule)


class TransferFences:
    """Makes the schedule stream wait for those of the host tier's transfers that touch its slots.

    A copy for storage is never one: it only reads, and its node stays locked until it is done.
    """

    def __init__(self, cache: "UnifiedRadixCache", schedule_stream: Stream) -> None:
        self._cache, self._schedule = cache, schedule_stream
        assert cache.cache_controller is not None
        self._loads = cache.cache_controller.l2_transfer_engine.host_to_device_stream
        self._write_backs: dict[Event, None] = {}

    def state_freed(self, node: int, write_backs: Iterable["HiCacheAck"]) -> None:
        """Note any write-back of `node`, whose copy may still run when its slot is freed."""
        for ack in write_backs:
            if node in ack.node_ids:
                self._write_backs[ack.finish_event] = None

    def before_fill(self, source_nodes: Iterable[int]) -> None:
        # The host cannot tell which slot it was handed, so the next fill stands for them all.
        while self._write_backs:
            self._schedule.wait_event(self._write_backs.popitem()[0])
        if any(node in self._cache.ongoing_load_back for node in source_nodes):
            self._schedule.wait_stream(self._loads)
