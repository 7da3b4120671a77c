"""Small records of checkpoints that were evicted or never saved, so that a miss has a reason."""

from bisect import bisect_right, insort
from collections import OrderedDict

from msgspec import Struct

from sglang_gdn_cache.core.prefix import fingerprint
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason, Tier
from sglang_gdn_cache.core.request import Request, Signature

_WINDOW = 4
_PER_SHELF = 16
_SHELF_BITS = 3


def signature_of(request: Request, depth: int) -> Signature:
    return Signature(
        request.prefix(depth), _shelf(request, _anchor(depth)), _ending(request, depth)
    )


class _Record(Struct, gc=False):
    signature: Signature
    reason: Reason
    tier: Tier | None


class Evidence:
    """Records are shelved by the tokens at a round depth just before their own.

    A prompt has a few round depths per doubling of its length, so a look-up visits at most a
    few dozen shelves however many records there are.
    """

    def __init__(self, shelves: int = 32768) -> None:
        self._capacity = shelves
        self._shelves: OrderedDict[int, tuple[_Record, ...]] = OrderedDict()
        self._anchors: list[int] = []
        """The round depths that have had a shelf, in order."""

    def record(self, signature: Signature, reason: Reason, tier: Tier | None = None) -> None:
        if shelf := self._shelves.pop(signature.shelf, ()):
            shelf = tuple(record for record in shelf if record.signature != signature)[
                1 - _PER_SHELF :
            ]
        elif (anchor := _anchor(signature.prefix.depth)) not in self._anchors:
            insort(self._anchors, anchor)
        self._shelves[signature.shelf] = (*shelf, _Record(signature, reason, tier))
        if len(self._shelves) > self._capacity:
            self._shelves.popitem(last=False)

    def deepest(self, request: Request, restored: int, limit: int) -> Loss | None:
        """The deepest record on the request's path that is past `restored` and within `limit`."""
        shallowest = _anchor(restored + 1)
        for anchor in reversed(self._anchors[: bisect_right(self._anchors, limit)]):
            if anchor < shallowest:
                break
            if shelf := self._shelves.get(_shelf(request, anchor)):
                for record in sorted(shelf, key=lambda each: -each.signature.prefix.depth):
                    signature, depth = record.signature, record.signature.prefix.depth
                    if (
                        restored < depth <= limit
                        and _ending(request, depth) == signature.ending
                        and request.prefix(depth) == signature.prefix
                    ):
                        return Loss(depth, record.reason, record.tier)
        return None


def _anchor(depth: int) -> int:
    """`depth` rounded down to its leading bits."""
    dropped = max(depth.bit_length() - _SHELF_BITS, 0)
    return depth >> dropped << dropped


def _ending(request: Request, depth: int) -> int:
    return fingerprint(request.tokens, max(depth - _WINDOW, 0), depth)


def _shelf(request: Request, anchor: int) -> int:
    return hash((request.namespace, _ending(request, anchor)))
