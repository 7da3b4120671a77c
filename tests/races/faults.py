"""Faults to plant in the cache, each with the shortest traffic that it corrupts."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from sglang_gdn_cache.core import steps
from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.device import StateDevice
from sglang_gdn_cache.engine.scheduler.fences import Fences
from tests.races.rig import slots, text


def remove_guards(monkeypatch):
    """Take out the checks of depth by which the cache would stop itself."""
    monkeypatch.setattr(steps, "needs_fill", lambda live, source, depth: not live.warm)
    monkeypatch.setattr(Catalog, "_check_key", lambda *_: None)


def swap_after_the_next_launch(monkeypatch):
    """The books change slots on time, but the device's table does so a step late."""
    run, late, started = StateDevice.run, [], set()

    def run_late(self, plan):
        promoted = [f for f in plan.fills if f.source and f.request in started]
        started.update(fill.request for fill in plan.fills)
        on_time = [f for f in plan.fills if f not in promoted]
        on_time += [f for f in late if {f.live, f.source} <= self._indices.keys()]
        late[:] = promoted
        run(self, replace(plan, fills=tuple(f for f in on_time if f.request in self._running)))

    monkeypatch.setattr(StateDevice, "run", run_late)


def no_fence_on_the_source(monkeypatch):
    fence = Fences.before_copy
    monkeypatch.setattr(Fences, "before_copy", lambda self, _, writer: fence(self, 0, writer))


def no_fence_on_the_destination(monkeypatch):
    fence = Fences.before_copy
    monkeypatch.setattr(Fences, "before_copy", lambda self, writer, _: fence(self, writer, 0))


def source_not_pinned(monkeypatch):
    pin, unpin = Catalog.pin, Catalog.unpin
    monkeypatch.setattr(Catalog, "pin", lambda self, slot: slot.node is None and pin(self, slot))
    monkeypatch.setattr(Catalog, "unpin", lambda self, slot: slot.pins and unpin(self, slot))
    # The source's id must outlive it for the restore to be queued at all.
    monkeypatch.setattr(
        PoolAllocator, "give_back", lambda self, s: self._slots.free(self.indices[s])
    )


def cold_start_over_matched_kv(monkeypatch):
    admit = Manager.admit

    def forget_the_source(self, request, *arguments):
        admit(self, request, *arguments)
        if request.source:
            self.catalog.unpin(request.source)
            request.source = None

    monkeypatch.setattr(Manager, "admit", forget_the_source)


def publish_at_another_depth(monkeypatch):
    publish = Catalog.publish

    def one_page_short(self, request, save, depth):
        if depth - 16 > self._tree._requests.running[request].kv.cache_protected_len:
            depth -= self._tree._cache.page_size
        publish(self, request, save, depth)

    monkeypatch.setattr(Catalog, "publish", one_page_short)


def a_snapshot_one_token_short(monkeypatch):
    order = StateDevice._order_snapshots

    def order_short(self, wanted):
        order(self, [snapshot._replace(depth=snapshot.depth - 1) for snapshot in wanted])

    monkeypatch.setattr(StateDevice, "_order_snapshots", order_short)


def a_reply_saved_on_the_schedule_stream(monkeypatch):
    monkeypatch.setattr(Fences, "ahead_of_forward", lambda *_: nullcontext())


def two_turns(rig):
    rig.ask(rig.next_turn(rig.ask(text(70), new_tokens=20)))


def a_prompt_twice(rig):
    rig.ask(text(200))
    rig.ask(text(200))


def a_prompt_in_chunks(rig):
    rig.ask(text(700), new_tokens=2)
    rig.ask(text(600))


def a_slot_changes_hands_under_a_forward(rig):
    rig.submit(text(3), new_tokens=9, stop_after=2)
    rig.submit(text(3, seed=1), new_tokens=9)
    rig.submit(text(3, seed=2))


def newcomers_want_the_slot_of_a_hit(rig):
    rig.submit(rig.next_turn(rig.ask(text(20))))
    rig.submit(text(5, seed=1))
    rig.submit(text(5, seed=2))


class Seen(Enum):
    """The first check that finds a fault. The hash of a forward's state finds them all."""

    BY_GUARD = "the cache stops itself"
    BY_ORDER = "only streams that run apart go wrong"
    BY_HASH = "any device goes wrong"


class Fault(NamedTuple):
    plant: Callable
    traffic: Callable
    flags: dict
    seen: Seen


_CHUNKS = {"chunked_prefill_size": 512}

FAULTS = {
    fault.plant.__name__: fault
    for fault in (
        Fault(swap_after_the_next_launch, a_prompt_in_chunks, _CHUNKS, Seen.BY_HASH),
        Fault(no_fence_on_the_source, a_prompt_in_chunks, _CHUNKS, Seen.BY_ORDER),
        Fault(
            no_fence_on_the_destination,
            a_slot_changes_hands_under_a_forward,
            {"page_size": 16, **slots(2)},
            Seen.BY_ORDER,
        ),
        Fault(source_not_pinned, newcomers_want_the_slot_of_a_hit, slots(3), Seen.BY_GUARD),
        Fault(a_snapshot_one_token_short, a_prompt_twice, {}, Seen.BY_HASH),
        Fault(a_reply_saved_on_the_schedule_stream, two_turns, {"page_size": 16}, Seen.BY_ORDER),
        Fault(cold_start_over_matched_kv, two_turns, {}, Seen.BY_GUARD),
        Fault(publish_at_another_depth, two_turns, {}, Seen.BY_GUARD),
    )
}
