"""When a chunk of a guess may delay the requests that are decoding, and how long it may be.

A prefill *stalls* the decode after it. The aim is to leave the 99th percentile of the time between
tokens alone. Steps and tokens stand in for time, so that all ranks decide alike.
"""

_SIZES = (256, 128, 64)
_IDLE_SIZE = 1024
_TAIL = 0.01
_MARGIN, _BY_CHANCE = 1.5, 4
"""Stalls are taken to fill the tail if they are this many times as many, and this many more."""
_DECODES_BETWEEN = 4
_WINDOW = 1024
"""All counts are halved after this many decodes."""


class Pace:
    def __init__(self) -> None:
        self._steps = self._since_prefill = 0
        self._decodes = self._by_requests = self._by_chunks = 0.0
        """The recent decodes, and how many of them each kind of prefill has stalled."""
        self._by_size = dict.fromkeys(_SIZES, 0.0)
        """The decodes that were stalled by requests' prefills of at least each size."""

    def chunk_size(self, decoding: bool) -> int:
        """The most tokens that a chunk may have now, or 0 if none may run.

        Where requests' own prefills fill the tail, chunks that are no longer leave it as it is.
        Otherwise they may take half of what those leave of it, and else wait for an idle moment.
        """
        if not decoding:
            return _IDLE_SIZE
        if self._since_prefill < _DECODES_BETWEEN:
            return 0
        tail = _TAIL * self._decodes
        if self._by_chunks + 1 <= (tail - self._by_requests) / 2:
            return _SIZES[0]
        filled = _MARGIN * tail + _BY_CHANCE
        return next((size for size in _SIZES if self._by_size[size] > filled), 0)

    def decoded(self) -> None:
        self._decodes += 1
        self._since_prefill += 1
        self._steps += 1
        if not self._steps % _WINDOW:
            self._decodes, self._by_chunks = self._decodes / 2, self._by_chunks / 2
            self._by_requests /= 2
            self._by_size = {size: stalls / 2 for size, stalls in self._by_size.items()}

    def stalled(self, tokens: int | None) -> None:
        """Count a prefill that would have had `tokens` without any guess. None is a chunk."""
        self._since_prefill = 0
        if tokens is None:
            self._by_chunks += 1
            return
        self._by_requests += 1
        for size in _SIZES:
            self._by_size[size] += tokens >= size
