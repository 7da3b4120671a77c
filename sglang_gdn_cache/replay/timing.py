"""How long a request holds its slots and KV."""

from dataclasses import dataclass

from sglang_gdn_cache.replay.trace import Trace


@dataclass(frozen=True)
class Timing:
    """The same for every contestant, whatever it hits, and counted from admission."""

    prefill_seconds: float = 0.2
    token_seconds: float = 0.015

    def peak_requests(self, trace: Trace) -> int:
        """The most requests that would run at once if none had to wait."""
        changes = []
        for request in trace:
            held = self.prefill_seconds + request.output_len * self.token_seconds
            changes += [(request.seconds, -1), (request.seconds + held, 1)]
        running = peak = 0
        for _, change in sorted(changes):
            running -= change
            peak = max(peak, running)
        return peak
