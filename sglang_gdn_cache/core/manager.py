"""The cache's state, and a request's way through it: admit, compute, release."""

from collections.abc import Callable, Iterable

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.eviction import Policy
from sglang_gdn_cache.core.eviction.tiers import TieredVictims
from sglang_gdn_cache.core.eviction.victims import Victims
from sglang_gdn_cache.core.placement.admission import Admission
from sglang_gdn_cache.core.placement.exact import Place, Placement
from sglang_gdn_cache.core.ports import Allocator, Device, Host, Tree
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Loss, Tier
from sglang_gdn_cache.core.reporting.repeats import Repeats
from sglang_gdn_cache.core.reporting.reports import Report, report
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Phase, Request
from sglang_gdn_cache.core.saves import Saves
from sglang_gdn_cache.core.slots import Ledger, SlotId
from sglang_gdn_cache.core.steps import Steps


class Manager:
    """It calls downward, and nothing in `core/` calls it. `steps` takes each batch."""

    def __init__(
        self,
        tree: Tree,
        allocator: Allocator,
        device: Device,
        placement: Placement,
        new_policy: Callable[[float], Policy],
        max_waits: int,
        draft_tokens: int = 0,
        host: Host | None = None,
    ) -> None:
        self._tree, self._allocator, self._device, self._host = tree, allocator, device, host
        self._max_waits, self._draft_tokens = max_waits, draft_tokens
        self.policy = new_policy(allocator.state_tokens)
        self.placement = placement
        self.stats = Stats()
        self.repeats: Repeats | None = None
        """A server sets it. A replay's tokens are made up, and repeat nothing."""
        self._start_empty(steps_so_far=0)

    def flush(self) -> None:
        """The tree and the pool have been emptied, while no request ran."""
        self.policy.clear()
        self._start_empty(self.steps.count)
        if self.repeats is not None:
            self.repeats.clear()

    def weights_changed(self, running: Iterable[Request]) -> None:
        """No later request will match what is cached, and the `running` ones mix two models."""
        for request in running:
            request.may_save = False
            self.saves.cancel(request)
        self.admission.leaders.clear()
        if self.repeats is not None:
            self.repeats.clear()
        if isinstance(self.victims, TieredVictims):
            self.victims.discard_all()
        else:
            self.victims.evict(lambda: (True, True))

    def explain(
        self, request: Request, restored: int, loaded: bool = False, left_below: Loss | None = None
    ) -> Report:
        """Count a request's first admission, and say why it starts from `restored`.

        If that is `loaded`, the state is on its way from the host. `left_below` is a deeper
        checkpoint that a lower tier could not bring.
        """
        self.victims.admitted(request)
        tier = self.catalog.entries[self._tree.node_of(request)].below if loaded else Tier.DEVICE
        known = self.placement, self.evidence, self.repeats
        return report(request, restored, tier, left_below, *known, self.stats)

    def admit(
        self, request: Request, restored: int, hit: SlotId | None, take_over: bool = False
    ) -> None:
        """Start `request` from depth `restored`. It pins the checkpoint `hit`, or takes it over.

        With a depth and no hit, the host tier is filling the request's own slot.
        """
        request.begin(restored, self.admission.points(request, restored))
        if hit is not None and take_over:
            request.live = self.catalog.hit(request, restored, hit)
            self.catalog.take_over(request.live)
        elif hit is not None:
            request.source = self.catalog.hit(request, restored, hit)
            self.catalog.pin(request.source)
        elif restored:
            request.live = self.ledger.adopt_loaded(self._allocator.bound_to(request), restored)
            self.stats.restores += 1
        if request.may_save:
            self.admission.leaders[request] = None

    def computed(self, request: Request, up_to: int) -> None:
        """The first `up_to` tokens of a request that goes on may enter the tree."""
        request.published_to = up_to
        if up_to >= request.prefill_end:
            self.admission.leaders.pop(request, None)
        self.saves.publish(request, min(up_to, request.prefill_end))

    def finished(self, request: Request, up_to: int, overran: bool = False) -> None:
        """So may those of one that has ended. If it `overran`, its last state is not theirs."""
        if not request.saves_reply:
            up_to = min(up_to, request.prompt_length)
        if request.may_save:
            self._tree.catch_up(request)
            self.steps.finish(request, up_to, overran)
            # KV without a state serves no hit, but shows the next request what it shares.
            if not self.victims.is_extra(request, Place.REPLY):
                self._tree.insert_kv(request, up_to // self.placement.page * self.placement.page)
            self.policy.answered()

    def release(self, request: Request) -> None:
        """`request` has finished, or was aborted or retracted."""
        self.admission.leaders.pop(request, None)
        if request.phase is not Phase.WAITING:
            self.steps.release(request)

    def freed(self, slot_id: SlotId) -> None:
        """The tree has let the state in `slot_id` go."""
        self.catalog.freed(self.ledger.slots[slot_id])

    def _start_empty(self, steps_so_far: int) -> None:
        tree, allocator, host = self._tree, self._allocator, self._host
        self.ledger = Ledger(allocator.give_back)
        self.evidence = Evidence()
        choosing = tree, allocator, self.policy, self.placement.page
        self.victims = Victims(*choosing) if host is None else TieredVictims(*choosing, host)
        self.catalog = Catalog(tree, self.ledger, self.victims, self.evidence, self.stats, host)
        self.admission = Admission(self.placement, self._max_waits)
        below = allocator, self._device, self.ledger, self.catalog
        self.saves = Saves(*below, self.victims, self.evidence, self.stats)
        self.steps = Steps(
            tree, *below, self.saves, self.stats, self.placement, self._draft_tokens, steps_so_far
        )
