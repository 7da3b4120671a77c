"""Count the requests that decode at once on one pool of slots, with stock's settings and ours.

Live CPU servers get --max-mamba-cache-size SLOTS and --max-running-requests REQUESTS. That many
replies are streamed together, and those that grow at the same moment are counted. Beside its
default, stock runs without the decode lock: with extra_buffer_lazy, with that and unified memory,
and with no_buffer. The table also gives the retractions and the worst error against transformers.
"""

import argparse
import json
import sys
from dataclasses import asdict

from tabulate import tabulate

from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.contestants import DEFAULT, FEWEST_SLOTS, NO_BUFFER, OURS, UNIFIED
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from testbed.capacity import Capacity, measure_capacity


def measure(slots: int, requests: int) -> dict[str, Capacity]:
    flags = ["--max-mamba-cache-size", slots, "--max-running-requests", requests]
    results = {}
    with workspace() as folder:
        model = small_model(folder)
        reference = Reference(model)
        for contestant in DEFAULT, FEWEST_SLOTS, NO_BUFFER, UNIFIED, OURS:
            print(f"Starting {contestant.name}", file=sys.stderr)
            with contestant.server(model, *flags, log=folder / "server.log") as server:
                results[contestant.name] = measure_capacity(server, reference, requests)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--slots", type=positive, default=40)
    parser.add_argument("--requests", type=positive, default=32)
    args = parser.parse_args()

    results = measure(args.slots, args.requests)
    if args.json:
        print(json.dumps(results, indent=2, default=asdict))
    else:
        title = f"{args.requests} requests, {args.slots} slots"
        rows = [[name, r.at_once, r.retractions, r.worst_error] for name, r in results.items()]
        headers = [title, "decoding at once", "retractions", "worst logprob error"]
        print(tabulate(rows, headers, "github", floatfmt=".0e"))
    return 0 if results[OURS.name].worst_error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
