"""What outlives a request is bounded, and mostly hidden from Python's collector of cycles."""

import gc
import random
import sys
from array import array
from collections import deque

import pytest

from sglang_gdn_cache.affinity import Conversations
from sglang_gdn_cache.core.eviction import reuse
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.repeats import Repeats
from sglang_gdn_cache.core.request import Match, Request
from tests.core.world import World, record

SLOTS = 500


class Traffic(World):
    """A world that is quick since it holds no tokens or states, with the gate and the router too.

    A third of the requests continue a chat, and each chat has a salt of its own.
    """

    def __init__(self):
        super().__init__(SLOTS, "learned", max_hold=300)
        self.core.repeats = self.core.reporter.repeats = Repeats()
        self._router = Conversations(16)
        self._rng, self._chats, self.sent = random.Random(0), deque(maxlen=50), 0
        self._parents, self._children, self._depth_of = {0: None}, {0: 0}, {0: 0}

    def serve(self, up_to):
        while self.sent < up_to:
            self.sent += 1
            is_new = self.sent % 3 or not self._chats
            chat = (array("q"), 0, str(self.sent)) if is_new else self._chats.popleft()
            self._turn(*chat)

    def _turn(self, history, node, salt):
        core, self.last = self.core, self.sent / 100
        tokens = history + array("q", self._rng.randbytes(8 * self._rng.randint(100, 160)))
        request = Request(salt, tokens, len(tokens), last_depth=len(tokens))
        request.enter(None, salt)
        request.match_limit = len(tokens) - 1
        self._router.route(tokens, request.namespace, {0: 0, 1: 0}, None)
        core.screen(request, self._depth_of[node], self.last)
        node = self.at[request] = node if node in self.held else 0
        core.admit(request, Match(self._depth_of[node], self.held.get(node)))
        self.bound[request] = self.take()
        self.prefill(request, len(tokens))
        core.finished(request, len(tokens))
        self._chats.append((tokens, self.at[request], salt))
        self.leave(request)
        del self.bound[request]

    def _forward(self, *_):
        self.core.steps.launched()
        self.core.steps.processed()

    def run(self, plan):
        pass

    def insert(self, request, depth, slot):
        self._nodes += 1
        node, parent = self._nodes, self.at[request]
        self._parents[node], self._children[node], self._depth_of[node] = parent, 0, depth
        self._children[parent] += 1
        self.at[request], self.held[node] = node, slot
        self.core.victims.unlocked(parent)
        return node

    def is_locked(self, node):
        return node in self.locks or node in self.at.values()

    def unlock(self, node):
        super().unlock(node)
        if not self.locks[node]:
            del self.locks[node]

    def parent(self, node):
        return self._parents[node]

    def children(self, node):
        return self._children[node]

    def evict_leaf(self, node):
        if node in self.held:
            self.core.freed(self.held.pop(node))
        parent = self._parents.pop(node)
        del self._children[node], self._depth_of[node]
        self._children[parent] -= 1
        return parent

    def drop_state(self, node, below):
        self.core.freed(self.held.pop(node))

    def take(self):
        # KV with no state goes too, as it would for lack of room.
        self.core.victims.evict(lambda: (len(self._parents) > 2 * SLOTS, False))
        return super().take()


def footprint():
    """The blocks of memory in use, and the objects that the collector tracks."""
    gc.collect()
    gc.collect()  # A tuple of tuples is untracked one level at a time.
    return sys.getallocatedblocks(), len(gc.get_objects())


@pytest.mark.heavy
def test_past_requests_leave_the_collector_little_to_visit():
    traffic = Traffic()
    traffic.serve(1500)
    _, before = footprint()
    traffic.serve(3500)
    assert traffic.core.stats.evictions > 2000 and traffic.core.stats.tokens_restored
    assert footprint()[1] - before < 1000


@pytest.mark.slow
def test_memory_and_tracked_objects_stay_flat_over_a_million_requests():
    empty, traffic, found = footprint(), Traffic(), []
    for requests in range(200_000, 1_000_001, 100_000):
        traffic.serve(requests)
        found.append([now - then for now, then in zip(footprint(), empty, strict=True)])
    blocks, tracked = zip(*found, strict=True)
    print(f"blocks {blocks}, tracked {tracked}")
    assert traffic.core.stats.tokens_restored > 10_000_000
    # The tables of passages take turns to be emptied, by which the count swings.
    assert max(blocks) < 1.1 * min(blocks)
    assert max(tracked) < 10_000


def test_a_claim_that_has_reached_the_last_age_is_in_no_queue(monkeypatch):
    monkeypatch.setattr(reuse, "AGES", (0, 4, 8))
    log = reuse.ReuseLog(History(), lambda holder: None)
    for number in range(1000):
        request = record(array("q", [number]), 1)
        log.admit(request)
        log.claim(request, 1, Place.PROMPT)
    assert sum(map(len, log._aging)) < 30
