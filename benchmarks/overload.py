"""Throughput and waits for a grid of agents and memories: closed-loop replays of one trace.

Exits with 1 if ours is over 5% below a stock setting whose longest wait is no longer than ours.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tabulate import tabulate

from sglang_gdn_cache.cli.values import count, seconds
from sglang_gdn_cache.replay.geometry import load_geometry
from sglang_gdn_cache.replay.output.report import COLOURS
from sglang_gdn_cache.replay.results import Agents, Setup
from sglang_gdn_cache.replay.search.contestants import CAPPED, CONTESTANTS, DEFAULT, Contestant
from sglang_gdn_cache.replay.search.searches import best_of, contexts_in
from sglang_gdn_cache.replay.search.sweep import run_searches
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.trace import Trace

LEAST_RATIO = 0.95
NAMES = (*DEFAULT, CAPPED)
CELLS = (
    *("8x20", "32x20", "128x20", "8x80", "32x80", "48x80", "64x80", "128x80"),
    *("8x320", "8x20+40", "32x20+40", "48x54+108"),
)
# Caps, as parts of the number of contexts that fit on the device.
CAP_SHARES = (0.42, 0.55)
HOST_CAP_SHARES = (0.7, 2)


def cell(text: str) -> tuple[int, ...]:
    agents, _, sizes = text.partition("x")
    memory, _, host = sizes.partition("+")
    return count(agents), count(memory), count(host) if host else 0


def settings(trace: Trace, setup: Setup, memory: int) -> list[tuple[str, Contestant]]:
    found = [(name, CONTESTANTS[name]) for name in DEFAULT]
    tuned, shares = CONTESTANTS["stock_tuned"], CAP_SHARES
    if setup.host_memory:
        tuned, shares = tuned.plus(hicache_write_policy="write_back"), HOST_CAP_SHARES
        found.append(("stock_tuned", tuned))
    fit = contexts_in(trace, setup, memory)
    caps = {min(max(1, round(fit * share)), setup.agents.count) for share in shares}
    lpm = tuned.plus(schedule_policy="lpm")
    return found + [(CAPPED, lpm.plus(max_running_requests=cap)) for cap in sorted(caps)]


def measure(trace: Trace, args: argparse.Namespace, agents: int, memory: int, host: int) -> dict:
    load = Agents(agents, args.max_pause, args.seconds)
    setup = Setup(load_geometry("qwen3-next-80b"), host_memory=host * 10**9, agents=load)
    row = {"agents": agents, "memory_gb": memory, "host_gb": host}
    key = {"format": 1, "trace": args.trace.name, "pause": args.max_pause, "seconds": args.seconds}
    kept = args.runs.read_text().splitlines() if args.runs and args.runs.exists() else []
    runs = {r["flags"]: r for r in map(json.loads, kept) if (key | row).items() <= r.items()}
    tried = settings(trace, setup, memory * 10**9)
    tried = [(name, contestant) for name, contestant in tried if name in args.contestants]
    new = [(name, contestant) for name, contestant in tried if str(contestant) not in runs]
    searches = [best_of(setup, memory * 10**9, [contestant]) for _, contestant in new]
    outcomes = [found.outcome for found in run_searches(trace, searches, args.jobs)]
    for (name, contestant), outcome in zip(new, outcomes, strict=True):
        run = runs[str(contestant)] = key | row | {"name": name, "flags": str(contestant)}
        run["tokens_per_second"] = outcome.throughput
        run["longest_wait"] = outcome.ttft_ms()["max"] / 1000
        run["moved_bytes_per_request"] = outcome.moved_bytes // max(1, len(outcome.served))
        if args.runs:
            with args.runs.open("a") as file:
                print(json.dumps(run), file=file)
    return row | {"runs": list(runs.values())}


def best(row: dict, name: str) -> dict:
    runs = (run for run in row["runs"] if run["name"] == name)
    return max(runs, key=lambda run: run["tokens_per_second"])


def ratio(row: dict) -> float:
    """Return our throughput over that of the best stock setting whose longest wait is no longer.

    The ratio is infinite if there is no such setting.
    """
    ours, stock = best(row, "gdn"), [run for run in row["runs"] if run["name"] != "gdn"]
    rivals = [r["tokens_per_second"] for r in stock if r["longest_wait"] <= ours["longest_wait"]]
    return ours["tokens_per_second"] / max(rivals) if rivals else math.inf


def table(rows: list[dict]) -> str:
    shape = "{tokens_per_second:,.0f} ({longest_wait:,.0f} s)"
    cells = [
        [row["agents"], row["memory_gb"], row["host_gb"]]
        + [shape.format(**best(row, name)) for name in NAMES]
        + [f"{ratio(row):.2f}"]
        for row in rows
    ]
    return tabulate(cells, ["Agents", "GB", "Host GB", *NAMES, "Ratio"], "github")


def plot(path: Path, rows: list[dict], memory: int) -> None:
    rows = [row for row in rows if (row["memory_gb"], row["host_gb"]) == (memory, 0)]
    rows.sort(key=lambda row: row["agents"])
    agents = [row["agents"] for row in rows]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = {"tokens_per_second": "Prompt tokens a second", "longest_wait": "Longest wait, s"}
    for axes, (field, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in NAMES:
            values = [best(row, name)[field] for row in rows]
            axes.plot(agents, values, "o-", label=name, color=COLOURS[name], markersize=4)
        axes.set(xlabel=f"Agents on {memory} GB", ylabel=label, xticks=agents, ylim=(0, None))
        axes.yaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", type=Path)
    add("--cells", nargs="+", type=cell, default=list(map(cell, CELLS)), help="AGENTSxGB[+HOST_GB]")
    add("--max-pause", type=seconds, default=10.0)
    add("--seconds", type=seconds, default=900.0, help="the measured window")
    add("--runs", type=Path, help="a JSONL file that keeps each replay, so that none runs twice")
    add("--contestants", nargs="+", choices=NAMES, default=NAMES, help="add only these to --runs")
    add("--plot", type=Path, help="where to draw the cells that have --plot-memory")
    add("--plot-memory", type=count, default=80, metavar="GB")
    add("--jobs", type=count, default=os.cpu_count())
    args = parser.parse_args()

    trace = read_trace(args.trace)
    rows = [measure(trace, args, *each) for each in args.cells]
    if any({run["name"] for run in row["runs"]} != set(NAMES) for row in rows):
        return 0
    print(table(rows))
    if args.plot:
        plot(args.plot, rows, args.plot_memory)
    return int(min(map(ratio, rows)) < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
