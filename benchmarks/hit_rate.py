"""Replay each trace at 40, 80 and 160 GB, and compare the hit rates of stock and our policies.

The replays are open loops at Qwen3-Next-80B's sizes, and are deterministic. `gdn` takes about 7
minutes of one core on the coding trace at 40 GB.
"""

import argparse
import json
import os
from pathlib import Path

from sglang_gdn_cache.harness.command import positive
from sglang_gdn_cache.replay.geometry import load_geometry
from sglang_gdn_cache.replay.output import report
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS, DEFAULT
from sglang_gdn_cache.replay.search.sweep import sweep
from sglang_gdn_cache.replay.traces.files import read_trace

MEMORIES = [size * 10**9 for size in (40, 80, 160)]
NAMES = (*DEFAULT, "gdn_greedy_dual")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--plot", type=Path, default=Path("hit-rate.png"), help="where to draw")
    parser.add_argument("--jobs", type=positive, default=os.cpu_count())
    args = parser.parse_args()

    setup = Setup(load_geometry("qwen3-next-80b"))
    contestants = {name: [CONTESTANTS[name]] for name in NAMES}
    panels = {
        path.name.partition(".")[0]: sweep(
            read_trace(path), setup, MEMORIES, contestants, args.jobs
        )
        for path in args.traces
    }
    if args.json:
        print(json.dumps(panels, indent=2))
    else:
        for name, each in panels.items():
            print(f"# {name}\n\n{report.tables(each, setup)}\n")
    report.plot(args.plot, panels)


if __name__ == "__main__":
    main()
