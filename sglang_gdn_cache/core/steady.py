"""Decoding rows that only continue. Their steps are counted for all at once, not row by row."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse

from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Ledger


class SteadyRows:
    """A steady row's slot has a stale `depth` and `writer` until its request is `settle`d."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._decodes = 0
        self._writer = 0
        self._rows: dict[Request, int] = {}
        """The count of decodes at which each request's live slot was up to date."""
        self._due: defaultdict[int, list[Request]] = defaultdict(list)

    def add(self, request: Request, wake_after: int | None) -> None:
        """Count `request` as steady, until the decode that is `wake_after` from now, if any."""
        self._rows[request] = self._decodes
        if wake_after is not None:
            self._due[self._decodes + wake_after].append(request)

    def decode(self, requests: Sequence[Request], step: int) -> list[Request]:
        """Count a decode step. Returns the requests that it leaves to the caller, in order."""
        for request in self._due.pop(self._decodes + 1, ()):
            self.settle(request)
        others = list(filterfalse(self._rows.__contains__, requests))
        if len(requests) - len(others) < len(self._rows):
            for request in self._rows.keys() - requests:
                self.settle(request)
        self._decodes, self._writer = self._decodes + 1, step
        return others

    def settle(self, request: Request) -> None:
        """Bring the live slot of `request` up to date, and stop counting it as steady."""
        if behind := self._decodes - self._rows.pop(request, self._decodes):
            live = request.live
            assert live is not None and live.depth is not None
            self._ledger.write(live, live.depth + behind, self._writer)
