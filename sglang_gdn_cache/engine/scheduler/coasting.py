"""Decoding rows that only continue. Their steps are counted for all at once, not row by row."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

from sglang_gdn_cache.core.slots import Slot


class Coasting:
    """A coasting slot's `depth` and `writer` lag. `settle` its request before reading them."""

    def __init__(self) -> None:
        self._decodes = 0
        self._writer = 0
        self._rows: dict[Any, tuple[Slot, int]] = {}
        """By request: its live slot, and the count of decodes at which that was up to date."""
        self._due: defaultdict[int, list[Any]] = defaultdict(list)

    def add(self, req: Any, live: Slot, wake_after: int | None) -> None:
        """Let `req` coast, until the decode that is `wake_after` from now, if one is given."""
        self._rows[req] = live, self._decodes
        if wake_after is not None:
            self._due[self._decodes + wake_after].append(req)

    def decode(self, reqs: Sequence[Any], step: int) -> list[Any]:
        """Count a decode step of `reqs`. Returns those that it leaves to the caller, in order."""
        for req in self._due.pop(self._decodes + 1, ()):
            self.settle(req)
        others = list(filterfalse(self._rows.__contains__, reqs))
        if len(reqs) - len(others) < len(self._rows):
            for req in self._rows.keys() - reqs:
                self.settle(req)
        self._decodes, self._writer = self._decodes + 1, step
        return others

    def settle(self, req: Any) -> None:
        """Bring the live slot of `req` up to date, and end its coasting."""
        live, since = self._rows.pop(req, (None, self._decodes))
        if since < self._decodes:
            assert live is not None and live.depth is not None
            live.depth += self._decodes - since
            live.writer = self._writer
