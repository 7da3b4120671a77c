"""What the scheduler spends with our cache, over stock's default and stock's eager level.

Each contestant is SGLang's own scheduler loop in a process of its own, with a forward that does
nothing, and they take turns. Most loads are judged by their whole cost, and stalls by their
longest step.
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
    """Its loads, each with its number of rounds."""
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
    parser.add_argument("--calls", action="store_true", help="count calls in place of CPU time")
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
