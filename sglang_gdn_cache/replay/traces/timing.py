"""How long a request takes when a miss costs no time: in open loop, and when it was recorded."""

from collections.abc import Callable
from dataclasses import dataclass

from sglang_gdn_cache.replay.traces.trace import Request, Trace


@dataclass(frozen=True)
class Timing:
    """A request's fixed times, counted from its admission, whatever it hits on any contestant."""

    prefill_seconds: float = 0.2
    token_seconds: float = 0.015

    def held(self, output_len: int) -> float:
        return self.prefill_seconds + output_len * self.token_seconds

    def peak_requests(self, trace: Trace) -> int:
        """The most requests that would run at once if none had to wait."""
        return self.peak(trace, lambda request: 1)

    def peak(self, trace: Trace, weight: Callable[[Request], int]) -> int:
        changes = []
        for request in trace:
            end, size = request.seconds + self.held(request.output_len), weight(request)
            changes += [(request.seconds, -size), (end, size)]
        running = peak = 0
        for _, change in sorted(changes):
            running -= change
            peak = max(peak, running)
        return peak
