"""What requests ask for their checkpoints, beyond the value that the policy sees in them.

A hint's ttl weighs on its checkpoint, within its tenant's share. And a tool loop keeps the
checkpoint at its query's end, which only the request after the loop will hit. A guess at
the next turn outdates the branch that the template is about to rewrite.
"""

from collections.abc import Callable, Iterator

from sglang_gdn_cache.core.eviction import Checkpoint, Policy
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node

PLAIN_TTL = 300
"""The seconds that an ordinary checkpoint is taken to be wanted for."""
_MOST_WEIGHT = 24
_SHARE = 1 / 4
"""The share of all checkpoints past which a tenant's hinted ones leave before other tenants'."""
_OUTDATED = 1e-6
"""The weight of a checkpoint that its conversation is about to leave behind."""

Tenant = str | None


class HintPriorities:
    def __init__(self, policy: Policy, page: int) -> None:
        self._policy, self._page = policy, page
        self._tenants: dict[Node, Tenant] = {}
        self._hinted: dict[Tenant, dict[Node, None]] = {}
        """Each tenant's hinted checkpoints. The one that was asked for longest ago comes first."""
        self._large: dict[Tenant, None] = {}
        """Tenants that were past their share at their latest hint."""

    def admitted(self, request: Request, hit: Node) -> None:
        checkpoint = start = self._policy.checkpoints.get(hit)
        if start is not None and start.weight == _OUTDATED:
            self._policy.set_priority(start, 1.0, start.kept)
        query_end = request.boundaries.query_end
        shallowest = min(request.ttls, default=request.prompt_length)
        while checkpoint is not None and (query_end or checkpoint.depth > shallowest - self._page):
            self._note_hints(request, checkpoint)
            if query_end and checkpoint.depth <= query_end:
                self._policy.set_priority(checkpoint, checkpoint.weight, kept=True)
                query_end = None
                start = None if start is checkpoint else start
            checkpoint = checkpoint.parent
        if start is None:
            return
        # If it was kept for a loop, this request has left that loop. So has one that hits a guess.
        self._policy.set_priority(start, start.weight, kept=False)
        if start.parent and start.parent.kept and not request.boundaries.query_end:
            self._policy.set_priority(start.parent, start.parent.weight, kept=False)

    def outdate(self, checkpoint: Checkpoint | None, fork: int) -> None:
        """Devalue a branch from `checkpoint` up to depth `fork`, while nothing else needs it."""
        checkpoints, below = self._policy.checkpoints, 0
        while checkpoint is not None and checkpoint.depth > fork:
            if checkpoints.get(checkpoint.key) is checkpoint:
                if len(checkpoint.children) > below or checkpoint.weight > 1:
                    return
                self._policy.set_priority(checkpoint, _OUTDATED, kept=False)
                below = 1
            checkpoint = checkpoint.parent

    def added(self, request: Request, node: Node) -> None:
        self._tenants[node] = _tenant_of(request)
        if request.ttls:
            self._note_hints(request, self._policy.checkpoints[node])

    def removed(self, node: Node) -> None:
        tenant = self._tenants.pop(node, None)
        if (hinted := self._hinted.get(tenant)) is not None:
            hinted.pop(node, None)
            if not hinted:
                del self._hinted[tenant]

    def is_crowded(self, request: Request) -> bool:
        """Whether another tenant's hints hold more than their share."""
        return any(tenant != _tenant_of(request) for tenant in self._past_share())

    def in_place_of(
        self, victim: Checkpoint, may_leave: Callable[[Checkpoint], bool]
    ) -> Checkpoint:
        """The checkpoint that leaves when the policy has named `victim`."""
        if not self._large:
            return victim
        tenants = list(self._past_share())
        if self._tenants.get(victim.key) in tenants:
            return victim
        hinted = (self._policy.checkpoints[n] for tenant in tenants for n in self._hinted[tenant])
        return next(filter(may_leave, hinted), victim)

    def _note_hints(self, request: Request, checkpoint: Checkpoint) -> None:
        ttls = [
            t for depth, t in request.ttls.items() if 0 <= depth - checkpoint.depth < self._page
        ]
        if ttls:
            weight = max(checkpoint.weight, min(max(ttls) / PLAIN_TTL, _MOST_WEIGHT))
            self._policy.set_priority(checkpoint, weight, checkpoint.kept)
            tenant = self._tenants.setdefault(checkpoint.key, _tenant_of(request))
            hinted = self._hinted.setdefault(tenant, {})
            hinted.pop(checkpoint.key, None)
            hinted[checkpoint.key] = self._large[tenant] = None

    def _past_share(self) -> Iterator[Tenant]:
        most = _SHARE * len(self._policy.checkpoints)
        self._large = {t: None for t in self._large if len(self._hinted.get(t, ())) > most}
        return iter(self._large)


def _tenant_of(request: Request) -> Tenant:
    extra_key, salt = request.namespace
    return salt or extra_key
