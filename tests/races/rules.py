"""The ordering rule, checked for every order of execution at once with vector clocks.

Two uses of one slot or table cell, one of them a write, must run in the order that they were
issued: by being on one stream, or through an event.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from tests.races.calls import Copy, Forward, HostWait, LookUp, Record, Wait, WriteTable


class Race(AssertionError):
    pass


def check_order(calls):
    """Raise Race on the first unordered pair. Return how many pairs crossed streams."""
    clocks, events, host = defaultdict(Counter), {}, Counter()
    last_uses = defaultdict(dict)
    crossings = 0
    for call in calls:
        if isinstance(call, HostWait):
            host |= events[call.event]
            continue
        clock = clocks[call.stream]
        clock |= host
        clock[call.stream] += 1
        if isinstance(call, Record):
            events[call.event] = clock.copy()
        elif isinstance(call, Wait):
            clock |= events[call.event]
        for place, writes in _uses(call):
            for (stream, wrote), (tick, earlier) in last_uses[place].items():
                if stream != call.stream and (writes or wrote):
                    crossings += 1
                    if clock[stream] < tick:
                        verb = "writes" if writes else "reads"
                        raise Race(f"{call} {verb} {place} with no fence behind {earlier}")
            last_uses[place][call.stream, writes] = clock[call.stream], call
    return crossings


def fences_in(calls):
    """The waits of the schedule stream for all that the forward stream has queued."""
    return {
        wait
        for record, wait in pairwise(calls)
        if isinstance(wait, Wait)
        and (wait.stream, record) == ("schedule", Record("forward", wait.event))
    }


def _uses(call):
    """Each (place, whether it is written)."""
    match call:
        case WriteTable(_, slots):
            yield from ((cell, True) for cell in slots)
        case Copy(_, sources, destinations):
            yield from ((f"slot {slot}", False) for slot in sources if slot >= 0)
            yield from ((f"slot {slot}", True) for slot in destinations)
        case LookUp(_, rows):
            yield from ((row.cell, False) for row in rows)
            snapshots = (snapshot for row in rows for snapshot in row.snapshots)
            yield from ((snapshot.cell, False) for snapshot in snapshots if snapshot.cell)
        case Forward(_, rows):
            yield from ((f"slot {row.slot}", True) for row in rows)
            yield from ((f"slot {each.slot}", True) for row in rows for each in row.snapshots)
