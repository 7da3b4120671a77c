"""When a chunk of a guess may delay the requests that are decoding, and how long it may be.

A prefill *stalls* the next token of each of them. The aim is to leave the 99th percentile of the
time between tokens alone. Steps and tokens stand in for time, so that all ranks decide alike.
"""

_SIZES = (256, 128, 64)
_IDLE_SIZE = 1024
_TAIL = 0.01
_DECODES_BETWEEN = 4
_WINDOW = 4096
"""All counts are halved after this many decodes."""


class Pace:
    def __init__(self) -> None:
        self._decodes = self._since_prefill = 0
        self._tokens = self._by_requests = self._by_chunks = 0.0
        """The tokens that were decoded, and how many of them each kind of prefill has stalled."""
        self._by_size = dict.fromkeys(_SIZES, 0.0)
        """The tokens that were stalled by requests' prefills of at least each size."""

    def chunk_size(self, decoding: int) -> int:
        """The most tokens that a chunk may have now, beside this many requests. 0 if none may run.

        Where requests' own prefills fill the tail, chunks that are no longer leave it as it is.
        Otherwise they may take half of what those leave of it, and else wait for an idle moment.
        """
        if not decoding:
            return _IDLE_SIZE
        if self._since_prefill < _DECODES_BETWEEN:
            return 0
        tail = _TAIL * self._tokens
        if self._by_chunks + decoding <= (tail - self._by_requests) / 2:
            return _SIZES[0]
        return next((size for size in _SIZES if self._by_size[size] > tail), 0)

    def decoded(self, decoding: int) -> None:
        self._tokens += decoding
        self._since_prefill += 1
        self._decodes += 1
        if not self._decodes % _WINDOW:
            self._tokens, self._by_chunks = self._tokens / 2, self._by_chunks / 2
            self._by_requests /= 2
            self._by_size = {size: stalled / 2 for size, stalled in self._by_size.items()}

    def prefilled(self, decoding: int, tokens: int | None) -> None:
        """Count a prefill that would have had `tokens` without any guess. None is a chunk."""
        self._since_prefill = 0
        if tokens is None:
            self._by_chunks += decoding
            return
        self._by_requests += decoding
        for size in _SIZES:
            self._by_size[size] += decoding * (tokens >= size)
