"""Measure the scheduler's CPU time with our cache, over stock's default and eager stock.

Each contestant is SGLang's own scheduler loop in a process of its own, with a forward that does
nothing and a full pool, so that every save evicts. They take turns.

`traffic` keeps 16 requests running on 400 slots, with replies of 64 tokens. A request brings about
1,000 new tokens, or a turn of 250. `host-tier` is the same with a host tier. `tenth` has 26 rows,
1,000 checkpoints and a long prompt of 10,000 tokens, and times each kind of step. `large` has ten
times as much of each. `stalls` has turns of 250 tokens, and is judged by its longest step.

Our prefills cost more because a chat's turn makes two saves, inserts and evictions where stock
makes one. Every request also gets a report, passes the gate and the policy, and has its restore
issued by the scheduler. None of these takes over a tenth of the time.

In the stalls our own bookkeeping does not grow, but a turn leaves two nodes to stock's one, which
doubles SGLang's own walks, inserts and leaf evictions. The last turns of the long chats take about
60 ms a step on a CPU, and a pause of Python's collector can add 25 or more.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import product

from tabulate import tabulate

from sglang_gdn_cache.harness.command import positive
from testbed import scheduler_loads as loads
from testbed.pairs import paired
from testbed.scheduler_loads import Load, Setting
from testbed.turns import CONTESTANTS, take_turns

GROUPS = ("traffic", "host-tier", "tenth", "large", "stalls")
LONG_ROUNDS = 2
"""The most rounds of a load that plays a whole long conversation in each."""


def group(name: str, rounds: int) -> list[tuple[Load, int]]:
    """Return the loads of the group `name`, each with its number of rounds."""
    if name == "stalls":
        long = loads.LongChats(), loads.Displaced(), loads.Displaced(slots=64)
        wide = loads.Siblings(), loads.Siblings(30_000)
        return [*product(long, [min(rounds, LONG_ROUNDS)]), *product(wide, [rounds])]
    if name in ("tenth", "large"):
        sizes = (26, 1_000, 10_000) if name == "tenth" else (256, 10_000, 100_000)
        return [(loads.Phases(*sizes, rounds), rounds)]
    return [(loads.Traffic(returns), rounds) for returns in (True, False)]


def measure(name: str, page: int, rounds: int, in_calls: bool) -> Iterator[dict]:
    setting = Setting(page, name == "host-tier", in_calls)
    judged_by = "longest_step" if name == "stalls" else "total"
    for load, count in group(name, rounds):
        found = take_turns(partial(load.loaded, setting), count, f"{name}, page size {page}")
        for phase in found["ours"][0]:
            costs = {who: [getattr(each[phase], judged_by) for each in found[who]] for who in found}
            scale = 1 if in_calls else 1e3
            yield {
                "load": name,
                "page": page,
                "phase": phase,
                "judged_by": judged_by,
                "steps": {who: found[who][-1][phase].steps for who in found},
                "unit": "calls" if in_calls else "ms",
                "cost": {who: scale * statistics.median(each) for who, each in costs.items()},
                "ours_over": {who: paired(costs["ours"], costs[who]) for who in ("stock", "eager")},
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=20)
    parser.add_argument("--loads", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--page-sizes", nargs="+", type=positive, default=(1, 64))
    parser.add_argument(
        "--calls", action="store_true", help="count Python and C calls in place of CPU time"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()
    results = [
        row
        for name, page in product(args.loads, args.page_sizes)
        for row in measure(name, page, args.rounds, args.calls)
    ]
    if args.json:
        print(json.dumps(results, indent=2))
        return
    rows = [
        (
            *(row[key] for key in ("load", "page", "phase")),
            *row["cost"].values(),
            *map(str, row["ours_over"].values()),
        )
        for row in results
    ]
    costs = (f"{who}, {results[0]['unit']}" for who in CONTESTANTS)
    headers = ("load", "page", "phase", *costs, "ours / stock", "ours / eager")
    print(tabulate(rows, headers, floatfmt=",.1f"))


if __name__ == "__main__":
    main()
