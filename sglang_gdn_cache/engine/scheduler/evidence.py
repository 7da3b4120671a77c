"""Small records of checkpoints that were evicted or never saved, so that a miss has a reason."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

from sglang_gdn_cache.core.reasons import Loss, Reason
from sglang_gdn_cache.engine.scheduler.prefixes import Prefix, namespace_of, prefix_of

_WINDOW = 4
_PER_SHELF = 16
_SHELF_BITS = 3


class Trace(NamedTuple):
    """What is needed to recognise a prefix once its tokens are gone."""

    prefix: Prefix
    shelf: Hashable
    ending: int


def trace_of(req: Any, depth: int) -> Trace:
    return Trace(prefix_of(req, depth), _shelf(req, _anchor(depth)), _ending(req, depth))


class Evidence:
    """Records are shelved by the tokens at a round depth just before their own.

    A prompt has a few round depths per doubling of its length, so a look-up visits a few
    dozen shelves however many records there are.
    """

    def __init__(self, shelves: int = 32768) -> None:
        self._capacity = shelves
        self._shelves: OrderedDict[Hashable, dict[Trace, Reason]] = OrderedDict()

    def record(self, trace: Trace, reason: Reason) -> None:
        shelf = self._shelves.setdefault(trace.shelf, {})
        self._shelves.move_to_end(trace.shelf)
        shelf.pop(trace, None)
        shelf[trace] = reason
        if len(shelf) > _PER_SHELF:
            del shelf[next(iter(shelf))]
        if len(self._shelves) > self._capacity:
            self._shelves.popitem(last=False)

    def deepest(self, req: Any, restored: int, limit: int) -> Loss | None:
        """The deepest record on `req`'s path that is past `restored` and within `limit`."""
        top = limit if self._shelves else 0
        while top > restored:
            anchor = _anchor(top)
            shelf = self._shelves.get(_shelf(req, anchor), {})
            for trace in sorted(shelf, key=lambda t: -t.prefix.depth):
                depth = trace.prefix.depth
                if (
                    restored < depth <= limit
                    and _ending(req, depth) == trace.ending
                    and prefix_of(req, depth) == trace.prefix
                ):
                    return Loss(depth, shelf[trace])
            top = anchor - 1
        return None


def _anchor(depth: int) -> int:
    """`depth` rounded down to its leading bits."""
    dropped = max(depth.bit_length() - _SHELF_BITS, 0)
    return depth >> dropped << dropped


def _ending(req: Any, depth: int) -> int:
    return hash(tuple(req.full_untruncated_fill_ids[max(depth - _WINDOW, 0) : depth]))


def _shelf(req: Any, anchor: int) -> Hashable:
    return namespace_of(req), anchor, _ending(req, anchor)
