"""Time to first token and throughput under sglang.benchmark.server_traffic: stock, and ours.

Every server sizes its pools within the same memory. "Stock tuned" is, for each load and each
measure, the best of stock's settings in that run. Flags after `--` go to every server.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import requests
import transformers
from matplotlib.figure import Figure
from tabulate import tabulate
from tqdm import tqdm

from sglang_gdn_cache.harness import traffic
from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.contestants import (
    DEFAULT,
    DENSE,
    EAGER,
    FEWEST_SLOTS,
    NO_BUFFER,
    OURS,
    UNIFIED,
)
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server, has_gpu

TUNINGS = {
    "eager": EAGER,
    "dense": DENSE,
    "fewest-slots": FEWEST_SLOTS,
    "no-buffer": NO_BUFFER,
    "unified": UNIFIED,
}
TUNED = "stock tuned"
CHATS = traffic.ChatShape(chats=8, turns=3, system=1000, document=3000, question=100, reply=300)
# For each measure of a run, how the best is picked.
MEASURES = {"median_ttft_ms": min, "tokens_per_second": max, "seconds": min, "hit_rate": max}

Runs = dict[str, dict[str, list[traffic.Run]]]
"""By load, then by contestant: one run a round."""


@dataclass(frozen=True)
class Figures:
    """One measure of one contestant. The ratio is to stock's default in the same round."""

    median: float
    ratio: float | None
    ratio_range: tuple[float, float] | None
    setting: str


def build_loads(tokenizer, folder: Path) -> dict[str, traffic.Load]:
    return {
        "never hits": traffic.shared_prefixes(32, users=1, prefix=1000, question=10, reply=32),
        "chat, reasoning dropped": traffic.chats(tokenizer, CHATS, folder / "dropped.json"),
        "chat, append-only": traffic.chats(tokenizer, CHATS, folder / "appended.json", True),
    }


def pools(server: Server) -> dict:
    info = requests.get(f"{server.url}/server_info", timeout=60).json()
    slots = info["internal_states"][0]["max_mamba_cache_size"]
    return {"slots": slots, "kv_tokens": info["max_total_num_tokens"]}


def race(args: argparse.Namespace, folder: Path) -> tuple[Runs, dict]:
    model = args.model_path or small_model(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    template = traffic.write_template(tokenizer, folder / "template.jinja")
    loads = build_loads(tokenizer, folder)
    loads = {name: load for name, load in loads.items() if not args.load or args.load in name}
    contestants = [DEFAULT, *(TUNINGS[name] for name in args.tunings), OURS]
    runs: Runs = {name: defaultdict(list) for name in loads}
    sizes = {}

    @contextlib.contextmanager
    def start(contestant):
        flags = ["--chat-template", template, *args.flags]
        log = folder / f"{contestants.index(contestant)}.log"
        with contestant.server(model, *flags, log=log) as server:
            sizes[contestant.name] = pools(server)
            # Untimed, so that no round pays for a first call.
            traffic.drive(server, next(iter(loads.values())), args.concurrency, in_process=True)
            yield server

    def measure(contestant, server: Server, load: str) -> None:
        run = traffic.drive(server, loads[load], args.concurrency, in_process=True)
        runs[load][contestant.name].append(run)
        bar.update()

    # The serving benchmark reseeds the global generator.
    rng = random.Random(0)
    total = args.rounds * len(loads) * len(contestants)
    with contextlib.ExitStack() as stack, tqdm(total=total, unit="run", mininterval=10) as bar:
        if args.together:
            servers = [(each, stack.enter_context(start(each))) for each in contestants]
            for load in list(loads) * args.rounds:
                for contestant, server in rng.sample(servers, len(servers)):
                    measure(contestant, server, load)
        else:
            for _ in range(args.rounds):
                for contestant in rng.sample(contestants, len(contestants)):
                    with start(contestant) as server:
                        for load in loads:
                            measure(contestant, server, load)
    return runs, sizes


def figures(runs: dict[str, list[traffic.Run]], name: str, measure: str) -> Figures:
    values, base = ([getattr(run, measure) for run in runs[n]] for n in (name, DEFAULT.name))
    if not all(base):
        return Figures(statistics.median(values), None, None, name)
    ratios = [value / other for value, other in zip(values, base, strict=True)]
    return Figures(
        statistics.median(values), statistics.median(ratios), (min(ratios), max(ratios)), name
    )


def summarise(runs: dict[str, list[traffic.Run]]) -> dict[str, dict[str, Figures]]:
    """By measure, then for stock's default, its best setting and ours."""
    summary = {}
    for measure, best in MEASURES.items():
        each = {name: figures(runs, name, measure) for name in runs}
        stock = (value for name, value in each.items() if name != OURS.name)
        summary[measure] = {
            DEFAULT.name: each[DEFAULT.name],
            TUNED: best(stock, key=lambda value: value.ratio or value.median),
            OURS.name: each[OURS.name],
        }
    return summary


def table(summaries: dict) -> str:
    labels = {
        "median_ttft_ms": ("median TTFT, ms", ".0f"),
        "tokens_per_second": ("output tokens/s", ".0f"),
        "seconds": ("total time, s", ".1f"),
        "hit_rate": ("hit rate", ".0%"),
    }
    rows = []
    for load, summary in summaries.items():
        for measure, (label, style) in labels.items():
            default, tuned, ours = summary[measure].values()
            ratio = ""
            if ours.ratio_range and measure != "hit_rate":
                ratio = "{:.2f} ({:.2f} to {:.2f})".format(ours.ratio, *ours.ratio_range)
            best = f"{tuned.median:{style}} ({tuned.setting.removeprefix('stock ')})"
            cells = [f"{default.median:{style}}", best, f"{ours.median:{style}}"]
            rows.append([load, label, *cells, ratio])
    headers = ["Load", "Measure", DEFAULT.name, TUNED, OURS.name, "ours / default (range)"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def draw(summaries: dict, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = {
        "median_ttft_ms": "Median time to first token, ms (lower is better)",
        "tokens_per_second": "Output tokens per second (higher is better)",
    }
    colours = {DEFAULT.name: "#bbbbbb", TUNED: "#777777", OURS.name: "#0072b2"}
    for axes, (measure, heading) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for column, (name, colour) in enumerate(colours.items()):
            places = [row + 0.27 * (column - 1) for row in range(len(summaries))]
            values = [summary[measure][name].median for summary in summaries.values()]
            axes.bar_label(axes.bar(places, values, 0.25, color=colour, label=name), fmt="%.0f")
        axes.set_xticks(range(len(summaries)), [load.replace(", ", ",\n") for load in summaries])
        axes.set_title(heading, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--plot", type=Path, default=Path("serving.png"), help="where to draw")
    parser.add_argument("--model-path", help="default: the small model, on the CPU")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--concurrency", type=positive, default=4)
    parser.add_argument("--load", choices=("never", "dropped", "append"), help="run only this one")
    parser.add_argument(
        "--tunings",
        nargs="*",
        choices=TUNINGS,
        default=["eager", "dense", "no-buffer"],
        help="stock's settings to try; the others help where slots or memory run short",
    )
    parser.add_argument(
        "--together",
        action="store_true",
        help="keep all servers up, and alternate between runs; by default they restart each round",
    )
    parser.add_argument("flags", nargs="*", help="for every server, after --")
    args = parser.parse_args()
    if args.together and args.model_path and has_gpu():
        parser.error("--together would leave each server less GPU memory than the one before")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    return args


def main() -> None:
    args = parse_arguments()
    with workspace() as folder:
        runs, sizes = race(args, folder)
    summaries = {load: summarise(each) for load, each in runs.items()}
    device = "GPU" if has_gpu() else f"CPU, {os.cpu_count()} cores"
    title = f"{args.model_path or 'Small model'} ({device}), {args.concurrency} at a time"
    if args.json:
        report = {"title": title, "pools": sizes, "summary": summaries, "runs": runs}
        print(json.dumps(report, indent=2, default=asdict))
    else:
        print(f"{title}, {args.rounds} rounds\n\n{table(summaries)}\n")
        print(tabulate([{"Pools": name, **size} for name, size in sizes.items()], "keys", "github"))
    draw(summaries, title, args.plot)
    print(f"Drew {args.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()
