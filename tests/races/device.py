"""A device whose streams run their queued work in any order that the events allow.

A state is the rolling hash of its tokens, so a forward sees exactly whether it starts from its own.
"""

import random
import zlib
from collections import defaultdict, deque
from itertools import accumulate

from tests.races.calls import Copy, Forward, HostWait, LookUp, Record, Wait, WriteTable

ZERO, TORN, UNWRITTEN = 0, "torn", "never written"
_PRIME = (1 << 61) - 1


class WrongState(AssertionError):
    pass


def roll(state, token, namespace):
    return (state * 1_000_003 + zlib.crc32(f"{namespace} {token}".encode()) + 1) % _PRIME


def states_of(tokens, namespace):
    """The state at each depth, from 0."""
    return list(accumulate(tokens, lambda state, t: roll(state, t, namespace), initial=ZERO))


class Device:
    def __init__(self, truth):
        """`truth[rid][depth]` is the state that a cache-free run would have."""
        self._truth = truth
        self._cells = defaultdict(int)
        self._found = {}
        self.states = defaultdict(lambda: UNWRITTEN)

    def run_in_order(self, calls):
        for call in calls:
            for _ in self._work(call):
                pass

    def run(self, calls, seed):
        """Seed 0 lets the forward lag as far as it may; other seeds shuffle the streams."""
        rng, queues, done = random.Random(seed), defaultdict(deque), {None}
        host_waits = []
        for call in calls:
            if isinstance(call, HostWait):
                host_waits = [*host_waits[-1:], call.event]
            else:
                needs = {*host_waits, call.event if isinstance(call, Wait) else None}
                queues[call.stream].append((needs, call, self._work(call)))
        pace = rng.choice([0.1, 0.5, 0.9]) if seed else 0
        while ready := [name for name, queue in queues.items() if queue and queue[0][0] <= done]:
            others = [name for name in ready if name != "forward"]
            forward_runs = not others or (others != ready and rng.random() < pace)
            queue = queues["forward" if forward_runs else rng.choice(others)]
            _, call, work = queue[0]
            if next(work, "finished") == "finished":
                queue.popleft()
                if isinstance(call, Record):
                    done.add(call.event)
        assert not any(queues.values()), "the streams wait for each other"

    def _work(self, call):
        """Yields wherever another stream's work can come between."""
        states = self.states
        match call:
            case WriteTable(_, slots):
                self._cells.update(slots)
            case Copy(_, sources, destinations):
                first_halves = [states[slot] if slot >= 0 else ZERO for slot in sources]
                states.update(dict.fromkeys(destinations, TORN))
                yield
                for source, half, slot in zip(sources, first_halves, destinations, strict=True):
                    whole = states[slot] == TORN and (source < 0 or states[source] == half)
                    states[slot] = half if whole else TORN
            case LookUp():
                self._found = self._cells.copy()
            case Forward(_, rows):
                results = self._start(rows)
                marker = object()
                states.update(dict.fromkeys(results, marker))
                yield
                for slot, state in results.items():
                    states[slot] = state if states[slot] is marker else TORN

    def _start(self, rows):
        results = {}
        for row in rows:
            truth, slot = self._truth[row.rid], self._found[row.cell]
            if self.states[slot] != truth[row.start] or slot in results:
                raise WrongState(f"{row} found {self.states[slot]} in slot {slot}")
            results[slot] = truth[row.end]
            for snapshot in row.snapshots:
                slot = self._found[snapshot.cell] if snapshot.cell else snapshot.slot
                if slot in results:
                    raise WrongState(f"{row} snapshots into a slot that its batch writes too")
                results[slot] = truth[snapshot.depth]
        return results
