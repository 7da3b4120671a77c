"""A subscriber to SGLang's KV events knows what each request will restore."""

import json
import os
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored
from sglang.srt.mem_cache import events as sglang_events

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.routing.coverage import Coverage
from sglang_gdn_cache.engine.launch.settings import variable_of
from sglang_gdn_cache.engine.scheduler import events
from testbed.subscriber import Subscriber, mixed_traffic
from tests.engine.tiered import open_tiers
from tests.races.rig import open_rig, text

SMALL = {"max_mamba_cache_size": 8, "max_running_requests": 4, "max_total_tokens": 2048}


class Followed:
    def __init__(self, rig, page):
        self.rig, self.subscriber, self.seen = rig, Subscriber(page), Counter()
        rig.scheduler.kv_events_publisher.kv_event_publisher = SimpleNamespace(
            publish=lambda batch: self.subscriber.read(msgspec.msgpack.encode(batch))
        )

    def ask(self, prompt, salt=None):
        expected = self.subscriber.restored(prompt, salt)
        overlap = self.subscriber.overlap(prompt, salt)
        req = self.rig.submit(prompt, 3, cache_salt=salt)
        self.rig.drain()
        report = req.gdn.report_json()
        assert (report["restored"], report.get("tier")) == expected, "a wrong prediction"
        self.seen.update([report["reason"], report.get("tier")])
        self.seen["misled"] += overlap > report["restored"]
        return list(req.output_ids)


@contextmanager
def follow(blocks="all", host=False, page=1, form="default", **flags):
    flags |= {"kv_events_config": json.dumps({"format": form}), "page_size": page}
    with (
        mock.patch.dict(os.environ, {variable_of("block_events"): blocks}),
        open_tiers(**flags) if host else open_rig(checked=False, **SMALL | flags) as rig,
    ):
        yield Followed(rig, page)


def through_a_flush(followed, count=45, check=lambda: None):
    def ask(prompt, salt):
        reply = followed.ask(prompt, salt)
        check()
        return reply

    mixed_traffic(ask, count)
    followed.rig.flush()
    followed.rig.drain()
    assert not followed.subscriber.checkpoints
    mixed_traffic(ask, count // 3)


SETUPS = {
    "tokens": {},
    "pages, Dynamo's format": {"page": 16, "form": "dynamo"},
    "pages and a host": {"page": 16, "host": True, "max_mamba_cache_size": 5, "hicache_ratio": 1.2},
}
each_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


@each_setup
def test_a_subscriber_predicts_each_restore_and_its_tier(setup):
    with follow(**setup) as followed:
        through_a_flush(followed)
    seen = followed.seen
    assert seen["device"] and seen["misled"] and seen["evicted"], seen
    assert bool(seen["host"]) == ("host" in setup)


@each_setup
def test_restorable_blocks_are_those_that_lead_to_a_checkpoint_each_announced_once(setup):
    with follow("restorable", **setup) as followed:
        subscriber = followed.subscriber

        def check():
            assert subscriber.blocks == subscriber.blocks_to_checkpoints()

        through_a_flush(followed, check=check)
    held = set()
    for event in subscriber.events:
        named = {(block, event.medium) for block in getattr(event, "block_hashes", ())}
        if isinstance(event, BlockStored):
            linked = event.ownership or event.parent_block_hash is None
            assert linked or (event.parent_block_hash, event.medium) in held
            assert held.isdisjoint(named)
        assert not isinstance(event, BlockRemoved) or named <= held
        held = held ^ named if named else set()


def test_a_restorable_block_has_the_session_and_the_image_spans_of_sglangs_own_event():
    def announced(blocks):
        with follow(blocks, page=16, form="dynamo") as followed:
            followed.rig.ask(prompt, session_id="chat")
            followed.rig.ask(text(200, 1))
        plain = (e for e in followed.subscriber.events if isinstance(e, BlockStored))
        return {
            block: (event.session_id, (event.mm_routing_spans or [[]] * (i + 1))[i])
            for event in plain
            for i, block in enumerate(() if event.ownership else event.block_hashes)
        }

    # The hash model has no images, so one of its own words stands for an image's pad value.
    prompt, labels = text(200), sglang_events.MmRoutingLabels()
    labels.register(prompt[40:41], "cat")
    with mock.patch.multiple(sglang_events, MM_PAD_SHIFT_VALUE=0, MM_ROUTING_LABELS=labels):
        theirs, ours = announced("all"), announced("restorable")
    assert ours == {block: theirs[block] for block in ours}
    assert {session for session, _ in ours.values()} == {"chat", None}
    assert any(spans for _, spans in ours.values())


def test_other_consumers_lose_nothing_by_the_checkpoint_events():
    with follow() as followed:
        mixed_traffic(followed.ask, 15)
    ours = [e for e in followed.subscriber.events if getattr(e, "ownership", None)]
    plain = [e for e in followed.subscriber.events[1:] if e not in ours]
    assert {type(each) for each in ours} == {BlockStored, BlockRemoved}
    assert {each.medium for each in ours} == {"STATE_GPU"}
    blocks = {block for each in plain for block in each.block_hashes}
    assert blocks.isdisjoint(block for each in ours for block in each.block_hashes)


def test_a_checkpoint_that_two_keys_share_a_hash_with_is_announced_until_both_have_left():
    with follow() as followed:
        rig, catalog = followed.rig, followed.rig.core.catalog
        first, _ = (rig.ask(text(200), extra_key=key).last_node for key in "ab")
        before = set(followed.subscriber.checkpoints)
        assert 2 * len(before) == len(catalog.entries)
        rig.cache.tree.evict_leaf(first)
        rig.drain()
        assert 2 * len(before) > len(catalog.entries)
        assert followed.subscriber.checkpoints == before


FAULTS = {
    "no removals": (events.CheckpointEvents, "checkpoint_removed", lambda *_: None),
    "no moves": (events, "_MEDIA", dict.fromkeys(events._MEDIA, events.StorageMedium.GPU)),
    "no notes": (Catalog, "_note", lambda *_: None),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_events_shows(fault):
    with (
        pytest.raises(AssertionError, match="a wrong prediction"),
        mock.patch.object(*fault),
        follow(**SETUPS["pages and a host"]) as followed,
    ):
        mixed_traffic(followed.ask, 60)


def test_without_a_publisher_nothing_is_noted_and_restorable_is_refused():
    with open_rig() as rig:
        rig.ask(text(100))
        assert rig.core.catalog.changed is None and "take_events" not in vars(rig.cache)
    with (
        pytest.raises(ValueError, match="restorable needs --kv-events-config"),
        open_rig({"block_events": "restorable"}),
    ):
        pass


def test_coverage_keeps_a_block_while_any_checkpoint_is_at_or_below_it():
    covered = Coverage()
    assert covered.add(1, None, [10, 11, 12, 13]) == 0
    assert covered.add(2, None, [10, 11]) == 2
    assert covered.add(3, 2, [12, 23]) == 1
    assert [covered.remove(node) for node in (2, 1, 3)] == [[], [13], [23, 12, 11, 10]]
