"""Small records of checkpoints that were evicted or never saved, so that a miss has a reason."""

from collections import OrderedDict

from msgspec import Struct

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.prefix import Prefix
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason, Tier
from sglang_gdn_cache.core.request import Request, Signature


class _Record(Struct, gc=False):
    prefix: Prefix
    reason: Reason
    tier: Tier | None


class Evidence:
    """A landmark is named by its last tokens alone, so a record also names its whole prefix."""

    def __init__(self, history: History, capacity: int = 1 << 16) -> None:
        self._history, self._capacity = history, capacity
        self._records: OrderedDict[int, _Record] = OrderedDict()

    def signature_of(self, request: Request, depth: int) -> Signature:
        return Signature(request.prefix(depth), self._history.at(request, depth))

    def record(self, signature: Signature, reason: Reason, tier: Tier | None = None) -> None:
        self._history.keep(landmark := signature.landmark)
        self._records[landmark.name] = _Record(signature.prefix, reason, tier)
        self._records.move_to_end(landmark.name)
        if len(self._records) > self._capacity:
            self._records.popitem(last=False)

    def deepest(self, request: Request, restored: int, limit: int) -> Loss | None:
        """The deepest record on the request's trail that is past `restored` and within `limit`."""
        for landmark in self._history.trail(request):
            if restored < landmark.depth <= limit and landmark.name in self._records:
                record = self._records[landmark.name]
                if request.prefix(landmark.depth) == record.prefix:
                    return Loss(landmark.depth, record.reason, record.tier)
        return None
