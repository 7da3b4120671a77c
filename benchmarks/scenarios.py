"""Play 19 situations that users report as misses on stock's default, eager stock and ours.

The live CPU servers have 64 slots, and by default chunks of 2,048 tokens. Eager stock misses a chat
that only appends, a rewritten tail that crosses a multiple of 64, a repeated prompt that ends on
one, and the second user of a system prompt. The last eight are those of `testbed/rewrites.py`.
Exits with 1 if ours misses any.
"""

import argparse
import json
import sys
from dataclasses import asdict

from tabulate import tabulate
from tqdm import tqdm

from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.contestants import DEFAULT, EAGER, OURS
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.reference import Reference
from testbed.rewrites import REWRITES
from testbed.scenarios import CHUNK, SCENARIOS, SIZE, Outcome, Setting, play

ALL = SCENARIOS | REWRITES
Results = dict[str, dict[str, Outcome]]


def measure(setting: Setting) -> Results:
    flags = ["--page-size", setting.page, "--chunked-prefill-size", setting.chunk]
    flags += ["--max-mamba-cache-size", 64]
    results = {}
    with workspace() as folder:
        model = small_model(folder)
        reference = Reference(model)
        for contestant in DEFAULT, EAGER, OURS:
            print(f"Starting {contestant.name}", file=sys.stderr)
            with contestant.server(model, *flags, log=folder / "server.log") as server:
                results[contestant.name] = {
                    name: play(name, scenario, server, reference, setting)
                    for name, scenario in tqdm(ALL.items(), contestant.name, disable=None)
                }
    return results


def cell(outcome: Outcome) -> str:
    return ", ".join(str(hit.cached) for hit in outcome.hits) + ("" if outcome.met else " (miss)")


def table(results: Results) -> str:
    rows = [
        [name, ", ".join(str(hit.at_least) for hit in results[OURS.name][name].hits)]
        + [cell(outcomes[name]) for outcomes in results.values()]
        for name in ALL
    ]
    columns = [outcomes.values() for outcomes in results.values()]
    rows += [
        ["Met", "", *(f"{sum(o.met for o in column)} of {len(column)}" for column in columns)],
        ["Worst logprob error", "", *(f"{max(o.worst_error for o in c):.0e}" for c in columns)],
    ]
    return tabulate(rows, ["Cached tokens", "at least", *results], "github", disable_numparse=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--size", type=positive, default=SIZE, help="tokens of common text")
    parser.add_argument("--page-size", type=positive, default=1)
    parser.add_argument("--chunked-prefill-size", type=positive, default=CHUNK)
    args = parser.parse_args()

    results = measure(Setting(args.size, args.page_size, args.chunked_prefill_size))
    if args.json:
        print(json.dumps(results, indent=2, default=lambda o: asdict(o) | {"met": o.met}))
    else:
        print(table(results))
    return 0 if all(outcome.met for outcome in results[OURS.name].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
