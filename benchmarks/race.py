"""Time each of our settings against stock's best on a GPU, with the layers of Qwen3.5-4B.

The weights are dummies and the vocabulary has 1,024 tokens, so nothing is downloaded. Eight
settings of stock's and five of ours take turns, each alone on the card. For each load, the table
gives the mean and the longest time to the first token and the total time, and each of our settings
over stock's best for that measure.

The target for the mean first token is a ratio of 1.02, except 1.0 for `append` and 0.8 for
`dropped`. The target for the total time is 1.02. `agents` has no target.

Flags after `--` go to every server. The exit status is 1 if a server failed.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from tabulate import tabulate

from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.contestants import (
    DEFAULT,
    DENSE,
    EAGER,
    NO_BUFFER,
    OURS,
    OURS_SERIAL,
    UNIFIED,
)
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server, ServerError, has_gpu, start_all
from testbed.pairs import paired
from testbed.race_loads import LOADS, play, timed
from testbed.real_sizes import write_qwen3_5_4b

TOTAL_TIME_TARGET = 1.02
COMPARED = {"mean_ttft_ms": "mean TTFT", "longest_ttft_ms": "longest TTFT", "seconds": "total"}

_EAGER_SCAN = {
    "stock": DEFAULT,
    "stock-dense": DENSE,
    "stock-no-buffer": NO_BUFFER,
    "ours": OURS,
    "ours-no-overlap": OURS_SERIAL,
}
_WITHOUT_GRAPHS = _EAGER_SCAN | {
    "stock-lpm": DENSE.plus("lpm", "--schedule-policy", "lpm"),
    "stock-unified": UNIFIED.plus("eager", *EAGER.flags),
    "ours-unified": OURS.plus("unified memory", "--enable-unified-memory"),
}
CONTESTANTS = _WITHOUT_GRAPHS | {
    f"{name}-graphed": each.graphed() for name, each in _EAGER_SCAN.items()
}

Rounds = dict[str, list[dict[str, float]]]
"""By contestant: the measures of each round."""


def measure(server: Server, load: str, seed: int, shrink: int) -> dict[str, float]:
    server.flush()
    answers, seconds = play(LOADS[load], functools.partial(timed, server), seed, shrink)
    firsts = [1e3 * answer.first_token for answer in answers]
    tokens = sum(answer.prompt_tokens for answer in answers)
    return {
        "mean_ttft_ms": statistics.fmean(firsts),
        "longest_ttft_ms": max(firsts),
        "seconds": seconds,
        "hit_rate": sum(answer.cached_tokens for answer in answers) / tokens,
    }


def race(args: argparse.Namespace, folder: Path) -> tuple[dict[str, Rounds], dict[str, str]]:
    """Return each load's rounds, and the error of each contestant that failed."""
    model = small_model(folder) if args.cpu else write_qwen3_5_4b(folder / "model")
    flags = [*([] if args.cpu else ["--load-format", "dummy"]), *args.flags]
    runs: dict[str, Rounds] = {load: defaultdict(list) for load in args.load}
    failures, rng = {}, random.Random(0)

    @contextlib.contextmanager
    def survived(name: str) -> Iterator[None]:
        try:
            yield
        except (ServerError, requests.RequestException) as error:
            failures[name] = str(error)
            print(f"{name} failed: {error}", file=sys.stderr)

    for group in [args.only] if args.together else [[name] for name in args.only]:
        with contextlib.ExitStack() as stack:
            print(f"Starting {', '.join(group)}", file=sys.stderr)
            servers = {
                name: CONTESTANTS[name].server(model, *flags, log=folder / f"{name}.log")
                for name in group
            }
            for name, started in start_all(stack, servers).items():
                with survived(name):
                    started.result()

            def run(name: str, load: str, seed: int, servers: dict[str, Server] = servers) -> None:
                if name not in failures:
                    with survived(name):
                        runs[load][name].append(measure(servers[name], load, seed, args.shrink))

            for load in args.load:
                # Round 0 is not counted: it compiles the kernels that this load needs.
                with ThreadPoolExecutor(len(group)) as pool:
                    list(pool.map(functools.partial(run, load=load, seed=0), group))
                for seed in range(1, args.rounds + 1):
                    for name in rng.sample(group, len(group)):
                        run(name, load, seed)
    return {
        load: {name: each[1:] for name, each in rounds.items() if len(each) > args.rounds}
        for load, rounds in runs.items()
    }, failures


def summarise(rounds: Rounds, target: float | None) -> dict:
    """Each contestant's means over the rounds, and each of ours over the best of stock's."""

    def values(name: str, key: str) -> list[float]:
        return [run[key] for run in rounds[name]]

    means = {
        name: {key: statistics.fmean(values(name, key)) for key in rounds[name][0]}
        for name in sorted(rounds, key=lambda name: (name.startswith("ours"), name))
    }
    stock = [name for name in means if name.startswith("stock")]
    best = {
        key: min(stock, key=lambda name: statistics.geometric_mean(values(name, key)))
        for key in (COMPARED if stock else ())
    }
    ratios = {
        name: {key: paired(values(name, key), values(best[key], key)) for key in best}
        for name in means
        if stock and name not in stock
    }
    targets = {} if target is None else {"mean_ttft_ms": target, "seconds": TOTAL_TIME_TARGET}
    met = {
        name: all(each[key].mean <= most for key, most in targets.items())
        for name, each in ratios.items()
        if targets
    }
    return {"means": means, "best_stock": best, "ratios": ratios, "targets": targets, "met": met}


def table(load: str, summary: dict) -> str:
    rows = []
    for name, means in summary["means"].items():
        row = [name]
        for key in COMPARED:
            mark = "*" * (summary["best_stock"].get(key) == name)
            row.append(f"{means[key]:,.{2 if key == 'seconds' else 1}f}{mark}")
        row += [f"{means['hit_rate']:.1%}", *map(str, summary["ratios"].get(name, {}).values())]
        if name in summary["met"]:
            row.append("met" if summary["met"][name] else "missed")
        rows.append(row)
    headers = [load, "mean TTFT, ms", "longest, ms", "total, s", "hit rate"]
    headers += [f"{heading} / best" for heading in COMPARED.values()]
    if targets := summary["targets"]:
        headers.append(f"TTFT {targets['mean_ttft_ms']}, total {targets['seconds']}")
    padded = [row + [""] * (len(headers) - len(row)) for row in rows]
    return tabulate(padded, headers, "github", disable_numparse=True)


def device() -> str:
    import torch

    return torch.cuda.get_device_name() if has_gpu() else f"CPU, {os.cpu_count()} cores"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument(
        "--cpu",
        action="store_true",
        help="serve the small model on the CPU, where fixed costs dominate and ours misses most "
        "of the targets",
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument(
        "--load",
        nargs="+",
        choices=LOADS,
        default=list(LOADS),
        help="cold-short and cold-long: one cold prompt at a time, of 300 or 4,000 tokens. "
        "hit-short and hit-long: one turn at a time that appends to such a prompt. "
        "never: 64 unrelated prompts of about 1,000 tokens, 16 at a time. "
        "append and dropped: 16 chats of 4 turns that keep or drop their reasoning. "
        "agents: 24 agents of 8 turns, with contexts of 16,000 to 32,000 tokens; "
        "cap the pools to overload them",
    )
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, help="default: all that apply")
    parser.add_argument(
        "--shrink", type=positive, help="divides lengths; default: 1, or 8 on a CPU"
    )
    parser.add_argument(
        "--together",
        action="store_true",
        help="keep all servers up and alternate between them, which cancels drift; "
        "on a GPU it needs -- --max-total-tokens N",
    )
    parser.add_argument("flags", nargs="*", help="for every server, after --")
    args = parser.parse_args()
    available = _WITHOUT_GRAPHS if args.cpu else CONTESTANTS
    args.only, args.load = (list(dict.fromkeys(x)) for x in (args.only or available, args.load))
    args.shrink = args.shrink or (8 if args.cpu else 1)
    if not available.keys() >= set(args.only):
        parser.error("a CPU has no graphs")
    if {name.partition("-")[0] for name in args.only} != {"stock", "ours"}:
        parser.error("--only needs a setting of stock's and one of ours")
    if args.together and not args.cpu and "--max-total-tokens" not in " ".join(args.flags):
        parser.error("--together needs -- --max-total-tokens N, or the first server fills the GPU")
    if not args.cpu and not has_gpu():
        parser.error("no CUDA GPU is visible to torch; --cpu runs the small model without one")
    return args


def main() -> int:
    args = parse_arguments()
    with workspace() as folder:
        runs, failures = race(args, folder)
    loads = {load: summarise(rounds, LOADS[load].target) for load, rounds in runs.items()}
    model = "the small model" if args.cpu else "the layers of Qwen3.5-4B"
    if args.json:
        setting = {"device": device(), "model": model, "shrink": args.shrink, "flags": args.flags}
        print(json.dumps(setting | {"loads": loads, "failed": failures, "runs": runs}, indent=2))
    else:
        print(f"{device()}; {model}; {args.rounds} rounds. A star marks stock's best.")
        for load, summary in loads.items():
            print(f"\n{table(load, summary)}")
        if failures:
            print(f"\nThese failed, and are left out where they did: {', '.join(failures)}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
