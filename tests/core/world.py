"""The ports in plain Python, so that the whole state machine runs without SGLang.

A state is the tuple of the tokens that it has seen, and a forward refuses any but its own.
"""

import random
from array import array
from collections import Counter

from sglang_gdn_cache.core import Config, Manager, Match, Request, Row


def text(length, seed=0):
    return random.Random(seed).choices(range(30_000), k=length)


def record(tokens, length=None, **fields):
    """A request whose prompt is the first `length` of these tokens."""
    return Request("", tokens, len(tokens) if length is None else length, **fields)


class World:
    """A tree with a node for each inserted prefix, a pool, and a device with no streams."""

    shares_memory, state_tokens, kv_tokens = False, 100.0, 1 << 20

    def __init__(self, slots=8, eviction="lru", **config):
        self.size, self.free, self.states = slots, list(range(slots)), {}
        self.keys, self.held = {0: ()}, {}
        self.locks, self.at, self.bound, self.plans = Counter(), {}, {}, []
        self._nodes, self._depths, self._snapshots = 0, {}, ()
        self.core = Manager(Config(eviction=eviction, **config), self, self, self, self)

    def admit(self, prompt, new_tokens=1, **fields):
        last_depth = len(prompt) + new_tokens - 1
        request = Request(
            str(prompt), array("q", prompt), len(prompt), last_depth=last_depth, **fields
        )
        request.match_limit = len(prompt) - 1
        hits = [n for n in self.held if self.keys[n] == tuple(prompt[:-1][: len(self.keys[n])])]
        node = self.at[request] = max(hits, key=lambda n: len(self.keys[n]), default=0)
        self.core.admit(request, Match(len(self.keys[node]), self.held.get(node)))
        self.bound[request] = self.take()
        return request, request.report

    def prefill(self, request, end):
        start = request.launched_to
        self.core.prefill([Row(request, start, end)])
        self._forward(request, start, end)
        self.core.computed(request, end)

    def decode(self, request):
        request.tokens.append(len(request.tokens))
        depth = self._depths[request] = len(request.tokens)
        self.core.decode([request])
        self._forward(request, depth - 1, depth)

    def finish(self, request):
        self.core.finished(request, len(request.tokens))
        self.leave(request)

    def leave(self, request):
        self.core.release(request, len(request.tokens))
        self.core.unlocked(self.at.pop(request))

    def ask(self, prompt, new_tokens=1, **fields):
        request, report = self.admit(prompt, new_tokens, **fields)
        self.prefill(request, len(prompt))
        for _ in range(new_tokens - 1):
            self.decode(request)
        self.finish(request)
        return list(request.tokens), report

    def depths(self):
        assert all(self.states[slot] == self.keys[node] for node, slot in self.held.items())
        return sorted(len(self.keys[node]) for node in self.held)

    def _forward(self, request, start, end):
        tokens, live = tuple(request.tokens), self.bound[request]
        assert self.states[live] == tokens[:start]
        self.states[live] = tokens[:end]
        self.states |= {snapshot.slot: tokens[: snapshot.depth] for snapshot in self._snapshots}
        self._snapshots = ()
        self.core.launched(is_decode=False)
        self.core.before_result()
        self.core.processed()

    # The tree.

    def node_of(self, request):
        return self.at[request]

    def insert(self, request, depth, slot):
        key = tuple(request.tokens[:depth])
        self._nodes += 1
        node = next((n for n in self.keys if self.keys[n] == key), self._nodes)
        self.keys[node], self.at[request], left = key, node, self.at[request]
        self.core.unlocked(left)
        return node if self.held.setdefault(node, slot) == slot else None

    def lock(self, node):
        self.locks[node] += 1

    def unlock(self, node):
        self.locks[node] -= 1
        self.core.unlocked(node)

    def is_locked(self, node):
        return self.state_is_locked(node) or node in self.at.values()

    def state_is_locked(self, node):
        return self.locks[node] > 0

    def parent(self, node):
        key = self.keys[node]
        above = [n for n, other in self.keys.items() if other != key and key[: len(other)] == other]
        return max(above, key=lambda n: len(self.keys[n]), default=None)

    def children(self, node):
        return sum(self.parent(n) == node for n in self.keys)

    def lacks_state(self, node):
        return node != 0 and node not in self.held

    def evict_leaf(self, node):
        parent = self.parent(node)
        if node in self.held:
            self.core.freed(self.held.pop(node))
        del self.keys[node]
        return parent

    def drop_state(self, node, below):
        assert self.children(node) == 1 and not self.locks[node]
        assert self.keys[below][: len(self.keys[node])] == self.keys[node] != self.keys[below]
        self.core.freed(self.held.pop(node))

    # The allocator.

    def has_room(self):
        return bool(self.free)

    def has_spare(self, slots):
        return len(self.free) >= slots

    def take(self):
        self.core.evict(lambda: (False, not self.free))
        return self.free.pop() if self.free else None

    def adopt_bound(self, request):
        return self.bound[request]

    def give_back(self, slot):
        self.states[slot] = "freed"
        self.free.append(slot)

    # The device.

    def run(self, plan):
        self.plans.append(plan)
        self._snapshots = plan.snapshots
        self.states |= {copy.slot: self.states[copy.live] for copy in plan.copies}
        for request, live, source in plan.fills:
            self.bound[request] = live
            self.states[live] = () if source is None else self.states[source]

    def decode_depth(self, request):
        return self._depths[request]

    def known_depth(self, request):
        return self._depths.get(request, request.launched_to)

    # The clock.

    is_first, last = True, 0.0

    def now(self):
        return self.last

    def agree(self, seconds):
        return seconds

    def _nothing(self, *_):
        pass

    catch_up = insert_kv = lock_only_kv = launched = processed = before_publish = _nothing
