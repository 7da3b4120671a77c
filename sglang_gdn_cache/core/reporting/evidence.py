"""Small records of checkpoints that were evicted or never saved, so that a miss has a reason."""

from collections import OrderedDict

from msgspec import Struct

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.prefix import Prefix
from sglang_gdn_cache.core.recent import remember
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason, Tier
from sglang_gdn_cache.core.request import Request, Signature


class _Record(Struct, gc=False):
    """The collector of cycles would visit a `Loss`, which is a tuple."""

    reason: Reason
    tier: Tier | None


class Evidence:
    """A landmark is named by its last tokens alone, so a record is kept by its whole prefix."""

    def __init__(self, history: History, capacity: int = 1 << 16) -> None:
        self._history, self._capacity = history, capacity
        self._records: OrderedDict[Prefix, _Record] = OrderedDict()

    def signature_of(self, request: Request, depth: int) -> Signature:
        return Signature(request.prefix(depth), self._history.at(request, depth))

    def record(self, signature: Signature, reason: Reason, tier: Tier | None = None) -> None:
        self._history.keep(signature.landmark)
        remember(self._records, signature.prefix, _Record(reason, tier), self._capacity)

    def deepest(self, request: Request, restored: int, limit: int) -> Loss | None:
        """The deepest record on the request's trail that is past `restored` and within `limit`."""
        found = None
        # From the shallowest, so that each token is read once.
        for landmark in self._history.trail(request)[::-1]:
            is_in_range = restored < (depth := landmark.depth) <= limit
            if is_in_range and (record := self._records.get(request.prefix(depth))):
                found = Loss(depth, record.reason, record.tier)
        return found
