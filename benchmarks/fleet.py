"""Live hit rates of chats: one replica, two of half its size behind a router, and two ranks."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from tabulate import tabulate

from sglang_gdn_cache.harness.command import workspace
from sglang_gdn_cache.harness.models import small_model
from testbed.fleet import Hits, Router, chat, replica, two_replicas

Rows = Iterator[tuple[str, Hits]]

POLICIES = ("round_robin", "cache_aware", "cache_aware --cache-threshold 0.5")


def one(model: Path) -> Rows:
    with replica(model, size=2) as server:
        yield "one replica with the joint memory", chat(server)


def router(model: Path) -> Rows:
    with two_replicas(model) as replicas:
        for policy in POLICIES:
            for each in replicas:
                each.flush()
            with Router(replicas, "--policy", *policy.split()) as front:
                yield f"smg --policy {policy}", chat(front)


def ranks(model: Path) -> Rows:
    for flags in "--dp-size 2 --load-balance-method round_robin", "--dp-size 2":
        with replica(model, *flags.split()) as server:
            yield flags, chat(server)


SETUPS = {setup.__name__: setup for setup in (one, router, ranks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    args = parser.parse_args()

    results = {}
    with workspace() as folder:
        model = small_model(folder)
        for setup in args.setups:
            for name, hits in SETUPS[setup](model):
                print(f"{name}: {hits.all_turns:.1%}", file=sys.stderr)
                results[name] = hits
    if args.json:
        print(json.dumps(results, indent=2, default=asdict))
    else:
        rows = [[name, hits.all_turns, hits.later_turns] for name, hits in results.items()]
        print(tabulate(rows, ["cached", "all turns", "later turns"], "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()
