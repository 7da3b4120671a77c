"""Faults to plant in the cache, each with the shortest traffic that it corrupts."""

from collections.abc import Callable
from typing import NamedTuple

from sglang_gdn_cache.core.ops import Action, Op
from sglang_gdn_cache.engine.scheduler import steps
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.checkpoints import Checkpoints
from sglang_gdn_cache.engine.scheduler.fences import Fences
from sglang_gdn_cache.engine.scheduler.pool import SlotPool
from tests.races.rig import slots, text


def remove_guards(monkeypatch):
    """Take out the checks of depth by which the cache would stop itself."""

    def op_for(row, live, source, depth):
        if live.warm:
            return Op(Action.CONTINUE, row, live)
        return Op(Action.RESTORE if source else Action.START_COLD, row, live, source, live.writer)

    def prepare(self, req, insert_params, token_ids_len, is_finished):
        insert_params.allow_missing_mamba = self._offered is None
        insert_params.mamba_value = self._offered and self._offered.index
        return token_ids_len

    monkeypatch.setattr(steps, "op_for", op_for)
    monkeypatch.setattr(Checkpoints, "prepare_for_caching_req", prepare)


def swap_after_the_next_launch(monkeypatch):
    after_launch, late = steps.Steps.after_launch, []

    def swap_late(self):
        step = self._unprocessed[-1]
        due, late[:] = late[:], [(run, slot, run.live.depth) for run, slot in step.promotions]
        step.promotions = [(run, slot) for run, slot, _ in due if run.live]
        after_launch(self)
        for run, _, planned_depth in due:
            if run.source:
                run.source.depth = planned_depth

    monkeypatch.setattr(steps.Steps, "after_launch", swap_late)


def no_fence_on_the_source(monkeypatch):
    fence = Fences.before_copy
    monkeypatch.setattr(Fences, "before_copy", lambda self, _, writer: fence(self, 0, writer))


def no_fence_on_the_destination(monkeypatch):
    fence = Fences.before_copy
    monkeypatch.setattr(Fences, "before_copy", lambda self, writer, _: fence(self, writer, 0))


def source_not_pinned(monkeypatch):
    unpin = SlotPool.unpin
    monkeypatch.setattr(SlotPool, "pin_on", lambda *_: None)
    monkeypatch.setattr(SlotPool, "unpin", lambda self, slot: slot.pins and unpin(self, slot))


def cold_start_over_matched_kv(monkeypatch):
    admit = GdnRadixCache.admit

    def forget_the_source(self, req, **options):
        admit(self, req, **options)
        if source := req.gdn.run.source:
            self.pool.unpin(source)
            req.gdn.run.source = None

    monkeypatch.setattr(GdnRadixCache, "admit", forget_the_source)


def publish_at_another_depth(monkeypatch):
    publish = Checkpoints.publish

    def one_page_short(self, req, run, save, depth):
        if depth - self._cache.page_size > req.kv.cache_protected_len:
            depth -= self._cache.page_size
        publish(self, req, run, save, depth)

    monkeypatch.setattr(Checkpoints, "publish", one_page_short)


def two_turns(rig):
    rig.ask(rig.next_turn(rig.ask(text(20), new_tokens=20)))


def a_slot_changes_hands_under_a_forward(rig):
    rig.submit(text(3), new_tokens=9, stop_after=2)
    rig.submit(text(3, seed=1), new_tokens=9)
    rig.submit(text(3, seed=2))


def newcomers_want_the_slot_of_a_hit(rig):
    rig.submit(rig.next_turn(rig.ask(text(20))))
    rig.submit(text(5, seed=1))
    rig.submit(text(5, seed=2))


class Fault(NamedTuple):
    plant: Callable
    traffic: Callable
    flags: dict
    guarded: bool
    """Whether the cache's own checks stop it, before a forward runs over a wrong state."""


FAULTS = {
    fault.plant.__name__: fault
    for fault in (
        Fault(swap_after_the_next_launch, two_turns, {"page_size": 16}, True),
        Fault(no_fence_on_the_source, two_turns, {"page_size": 16}, False),
        Fault(
            no_fence_on_the_destination,
            a_slot_changes_hands_under_a_forward,
            {"page_size": 16, **slots(2)},
            False,
        ),
        Fault(source_not_pinned, newcomers_want_the_slot_of_a_hit, slots(3), True),
        Fault(cold_start_over_matched_kv, two_turns, {}, True),
        Fault(publish_at_another_depth, two_turns, {}, True),
    )
}
