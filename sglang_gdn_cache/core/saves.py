"""A save, from the slot that it reserves to the checkpoint that it publishes."""

from dataclasses import dataclass, field

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.eviction.victims import Victims
from sglang_gdn_cache.core.placement.exact import Place, Target
from sglang_gdn_cache.core.ports import Allocator, Device
from sglang_gdn_cache.core.prefix import Prefix
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Request, Save, Signature
from sglang_gdn_cache.core.slots import Ledger, Role

_SPARE_SLOTS = 5
"""A rung is saved only while this many slots are free, so that its prompt's other saves get one."""


@dataclass(eq=False)
class Saves:
    """Every save is optional, and each one that is not made is counted by its cause.

    A save in mid-reply is a *standby*: it waits off the tree for the reply's end, since a later
    one may replace it. It gives its slot up to a request or a prompt that finds no other.
    """

    allocator: Allocator
    device: Device
    ledger: Ledger
    catalog: Catalog
    victims: Victims
    evidence: Evidence
    stats: Stats
    standbys: dict[Request, Save] = field(default_factory=dict)
    _under_way: set[Prefix] = field(default_factory=set)

    @property
    def borrowed(self) -> int:
        """Slots that a save or a restore will give back within a step or two."""
        return self.ledger.held[Role.RESERVED] + self.ledger.pinned - len(self.standbys)

    def reserve(self, request: Request, target: Target) -> Save | None:
        """Borrow a slot for the state at `target`, unless the save is to be skipped."""
        if target.depth > request.prompt_length and not request.saves_reply:
            return None
        if target.place is Place.RUNG and not self.allocator.has_spare(_SPARE_SLOTS):
            return None
        in_prompt = target.depth <= request.prefill_end
        signature = self.evidence.signature_of(request, target.depth) if in_prompt else None
        if signature and (
            self.catalog.has(signature.prefix) or signature.prefix in self._under_way
        ):
            request.saved = target.depth
            return self._skip(Skip.EXISTS if self.catalog.has(signature.prefix) else Skip.DUPLICATE)
        if self.victims.is_extra(request, target.place):
            return self._skip(Skip.NOT_WORTH_IT, signature)
        score = self.victims.propose(request, target.depth, target.place)
        if score is not None and not self.victims.is_worth_a_slot(request, target.place, score):
            return self._skip(Skip.NOT_WORTH_IT, signature)
        slot_id = self.allocator.take()
        if slot_id is None and in_prompt and self.give_up_a_standby():
            slot_id = self.allocator.take()
        if slot_id is None:
            return self._skip(Skip.NO_SLOT, signature)
        save = Save(self.ledger.adopt(slot_id, Role.RESERVED), target.place, signature)
        request.pending.append(save)
        request.saved = target.depth
        if request.hints and request.saved_for_hints < target.depth <= request.hints[-1]:
            request.saved_for_hints = target.depth
        if signature:
            self._under_way.add(signature.prefix)
        return save

    def stand_by(self, request: Request, save: Save) -> None:
        """Keep `save` until the reply ends, in place of the one kept so far."""
        if (earlier := self.standbys.get(request, save)) is not save:
            self.drop(request, earlier)
        self.standbys[request] = save

    def give_up_a_standby(self) -> bool:
        """Free the newest, whose reply has come the least far. False if there is none."""
        if not self.standbys:
            return False
        self.drop(*next(reversed(self.standbys.items())))
        self._skip(Skip.NO_SLOT)
        return True

    def publish(self, request: Request, up_to: int) -> None:
        """Publish the pending saves of `request` that lie within its first `up_to` tokens."""
        for save in list(request.pending):
            depth = save.slot.depth
            if depth is not None and depth <= up_to:
                self._forget(request, save)
                self._publish(request, save, depth)

    def promote_last_state(self, request: Request, depth: int) -> None:
        """Publish a finished request's live slot, which needs no replacement."""
        if self.victims.is_extra(request, Place.REPLY):
            self._skip(Skip.NOT_WORTH_IT)
            return
        live, request.live = request.live, None
        assert live is not None
        if request.guess is None:
            self.victims.propose(request, depth, Place.REPLY)
        self.ledger.freeze(live, None)
        self._publish(request, Save(live, Place.REPLY), depth)

    def cancel(self, request: Request) -> None:
        for save in list(request.pending):
            self.drop(request, save)
            self._skip(Skip.CANCELLED)

    def drop(self, request: Request, save: Save) -> None:
        self._forget(request, save)
        self.ledger.release(save.slot)

    def _publish(self, request: Request, save: Save, depth: int) -> None:
        self.device.before_publish(save.slot.writer)
        self.catalog.publish(request, save, depth)

    def _forget(self, request: Request, save: Save) -> None:
        request.pending.remove(save)
        if save.signature is not None:
            self._under_way.discard(save.signature.prefix)
        if self.standbys.get(request) is save:
            del self.standbys[request]

    def _skip(self, cause: Skip, signature: Signature | None = None) -> Save | None:
        self.stats.skips[cause] += 1
        if signature is not None:
            self.evidence.record(signature, Reason.SAVE_SKIPPED)
        return None
