"""Ordering between the schedule stream and the streams that also touch slots."""

from collections.abc import Sequence

from sglang_gdn_cache.engine.seams.shapes import Stream


class Fences:
    """Makes the schedule stream wait, on the device, for a step that may still be running.

    At most one step is unprocessed when the next is prepared, so waiting for the forward
    stream waits for exactly that forward, and a step that needs no fence records no event.
    """

    def __init__(
        self,
        schedule_stream: Stream | None = None,
        forward_stream: Stream | None = None,
        transfer_streams: Sequence[Stream] = (),
        slots_move: bool = False,
    ) -> None:
        self._schedule = schedule_stream
        self._forward = forward_stream
        self._transfers = transfer_streams
        self._slots_move = slots_move
        self.launched = 0
        self.processed = 0

    def before_copy(self, source_writer: int, destination_writer: int) -> None:
        """Order a restore behind the last users of its sources and destinations."""
        # Unified memory may hand out bytes that the running forward knows under another id.
        self._wait_for(
            self.launched if self._slots_move else max(source_writer, destination_writer)
        )
        for stream in self._transfers:
            self._wait_on(stream)

    def before_publish(self, writer: int) -> None:
        """Order the host tier's backup of a new checkpoint behind the forward that writes it."""
        if self._transfers:
            self._wait_for(writer)

    def _wait_for(self, step: int) -> None:
        if step > self.processed:
            self._wait_on(self._forward)

    def _wait_on(self, stream: Stream | None) -> None:
        if self._schedule is not None and stream is not None and stream is not self._schedule:
            self._schedule.wait_stream(stream)
