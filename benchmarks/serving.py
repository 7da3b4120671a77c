"""Time live servers, stock and ours, under sglang.benchmark.server_traffic.

By default four requests run at a time, with memory to spare. A chat load is 8 chats of 3 turns,
with one system prompt, a document of up to 3,000 tokens each, and replies of 300. The `never` load
is 32 unrelated prompts of about 1,000 tokens, with replies of 32. Forwards, prefilled tokens and
copied state bytes are counted too.

Every server sizes its pools within the same memory. Each side's best setting is chosen for each
load and each measure, and the two are compared round by round. Stock's `dense` is eager with
--mamba-track-interval 64. Its `no-buffer` has no overlap, which on a CPU only delays, so ours then
runs both with and without overlap. Flags after `--` go to every server.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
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
    OURS_SERIAL,
    UNIFIED,
)
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server, has_gpu
from testbed import counters
from testbed.pairs import paired
from testbed.probes import plugin_env

TUNINGS = {
    "default": DEFAULT,
    "eager": EAGER,
    "dense": DENSE,
    "fewest-slots": FEWEST_SLOTS,
    "no-buffer": NO_BUFFER,
    "unified": UNIFIED,
}
CHATS = traffic.ChatShape(chats=8, turns=3, system=1000, document=3000, question=100, reply=300)
WARM_UP = traffic.shared_prefixes(2, users=4, prefix=2000, question=100, reply=8)
# Each measure's heading, and the function that picks its best value, or None if not compared.
MEASURES = {
    "median_ttft_ms": ("median TTFT, ms", min),
    "mean_ttft_ms": ("mean TTFT, ms", min),
    "tokens_per_second": ("output tokens/s", max),
    "seconds": ("total time, s", min),
    "forwards": ("forwards", min),
    "prefill_forwards": ("prefill forwards", min),
    "prefilled_tokens": ("prefilled tokens", min),
    "state_bytes_copied": ("state bytes copied", None),
    "hit_rate": ("hit rate", None),
    "queue_ms": ("queued, ms", None),
    "prefill_ms": ("prefill, ms", None),
    "delivery_ms": ("delivery, ms", None),
}

Rounds = dict[str, list[dict[str, float]]]
"""By contestant: the measures of each round."""


def build_loads(tokenizer, folder: Path, reply: int) -> dict[str, traffic.Load]:
    chats = replace(CHATS, reply=reply)
    return {
        "never hits": traffic.shared_prefixes(32, users=1, prefix=1000, question=10, reply=32),
        "chat, reasoning dropped": traffic.chats(tokenizer, chats, folder / "dropped.json"),
        "chat, append-only": traffic.chats(tokenizer, chats, folder / "appended.json", True),
    }


def pools(server: Server) -> dict:
    info = requests.get(f"{server.url}/server_info", timeout=60).json()
    slots = info["internal_states"][0]["max_mamba_cache_size"]
    return {"slots": slots, "kv_tokens": info["max_total_num_tokens"]}


def race(args: argparse.Namespace, folder: Path) -> tuple[dict[str, Rounds], dict]:
    model = args.model_path or small_model(folder, args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    template = traffic.write_template(tokenizer, folder / "template.jinja")
    loads = build_loads(tokenizer, folder, args.reply)
    loads = {name: load for name, load in loads.items() if any(word in name for word in args.load)}
    contestants = [*(TUNINGS[name] for name in args.tunings), OURS]
    # Stock's no_buffer gives up overlap, which on a CPU only delays a first token.
    contestants += [OURS_SERIAL] * (NO_BUFFER in contestants)
    probe = plugin_env(folder, f"{counters.__name__}:register")
    probe[counters.FILE] = str(counted := folder / "counters.json")
    runs: dict[str, Rounds] = {name: defaultdict(list) for name in loads}
    sizes = {}

    @contextlib.contextmanager
    def start(contestant):
        flags = ["--chat-template", template, *args.flags]
        log = folder / f"{contestants.index(contestant)}.log"
        with replace(contestant, env={**contestant.env, **probe}).server(
            model, *flags, log=log
        ) as server:
            sizes[contestant.name] = pools(server)
            # Untimed, so that no round pays for a first call.
            traffic.drive(server, WARM_UP, args.concurrency, in_process=True)
            yield server

    def measure(contestant, server: Server, load: str) -> None:
        run = traffic.drive(server, loads[load], args.concurrency, in_process=True)
        found = vars(run) | counters.read(server, counted)
        found["mean_ttft_ms"] = statistics.fmean(run.ttfts_ms)
        runs[load][contestant.name].append({name: found[name] for name in MEASURES})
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


def medians(rounds: Rounds) -> dict[str, dict[str, float]]:
    return {
        name: {measure: statistics.median(run[measure] for run in runs) for measure in MEASURES}
        for name, runs in rounds.items()
    }


def compare(rounds: Rounds) -> dict[str, dict]:
    """By measure: each side's best setting, and ours over stock's."""
    found = {}
    for measure, (_, best) in MEASURES.items():
        if best is not None:
            values = {name: [run[measure] for run in runs] for name, runs in rounds.items()}
            means = {name: statistics.geometric_mean(each) for name, each in values.items()}
            stock, ours = (
                best((name for name in means if name.startswith(side)), key=means.get)
                for side in ("stock", "ours")
            )
            found[measure] = {
                "stock": stock,
                "ours": ours,
                "ratio": paired(values[ours], values[stock]),
                "with_overlap": paired(values[OURS.name], values[stock]),
            }
    return found


def tables(load: str, rounds: Rounds) -> str:
    columns = medians(rounds)
    comparisons = compare(rounds)
    rows = []
    for measure, (heading, _) in MEASURES.items():
        style = {"hit_rate": ".1%", "seconds": ".1f"}.get(measure, ",.0f")
        rows.append([heading, *(f"{column[measure]:{style}}" for column in columns.values())])
        if measure in comparisons:
            rows[-1] += [str(comparisons[measure][key]) for key in ("ratio", "with_overlap")]
    headers = [load, *columns, "best ours / best stock", "ours / best stock"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def draw(runs: dict[str, Rounds], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = {
        "median_ttft_ms": "Median time to first token, ms (lower is better)",
        "tokens_per_second": "Output tokens per second (higher is better)",
    }
    loads = [medians(rounds) for rounds in runs.values()]
    width = 0.8 / len(loads[0])
    for axes, (measure, heading) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for column, name in enumerate(sorted(loads[0])):
            places = [row - 0.4 + width * (column + 0.5) for row in range(len(loads))]
            bars = axes.bar(places, [load[name][measure] for load in loads], width, label=name)
            axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(loads)), [load.replace(", ", ",\n") for load in runs])
        axes.set_title(heading, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--plot", type=Path, default=Path("serving.png"), help="where to draw")
    parser.add_argument("--model-path", help="default: a generated model, on the CPU")
    parser.add_argument(
        "--model",
        choices=("qwen3_5", "qwen3_5_wide"),
        default="qwen3_5",
        help="which generated model",
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--reply", type=positive, default=CHATS.reply, help="tokens, in a chat")
    parser.add_argument("--concurrency", type=positive, default=4)
    loads = ("never", "dropped", "append")
    parser.add_argument("--load", nargs="+", choices=loads, default=loads, help="run only these")
    parser.add_argument(
        "--tunings",
        nargs="+",
        choices=TUNINGS,
        default=["default", "eager", "dense", "no-buffer"],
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
    device = "GPU" if has_gpu() else f"CPU, {os.cpu_count()} cores"
    title = f"{args.model_path or args.model} ({device}), {args.concurrency} at a time"
    if args.json:
        summaries = {load: compare(rounds) for load, rounds in runs.items()}
        report = {"title": title, "pools": sizes, "summary": summaries, "runs": runs}
        print(json.dumps(report, indent=2))
    else:
        print(f"{title}, {args.rounds} rounds\n")
        for load, rounds in runs.items():
            print(f"{tables(load, rounds)}\n")
        print(tabulate([{"Pools": name, **size} for name, size in sizes.items()], "keys", "github"))
    draw(runs, title, args.plot)
    print(f"Drew {args.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()
