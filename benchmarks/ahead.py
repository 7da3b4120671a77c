"""Time --gdn-cache-prefill-ahead: the first token that it gains, and what other streams pay.

A GPU serves the layers of Qwen3.5-4B with dummy weights, and --cpu the wide model. All servers stay
up and take turns, and one-off prompts fill their pools before each part. Each reply reasons
for 100 tokens.

`first` times a query of 30 tokens through OpenAI's client, a pause after a reply with an answer of
600 tokens, and after a tool loop of five steps with results of 200 tokens. Each contestant is
divided by stock's best. The target is 0.5.

`load` runs chats of four turns, whose replies have 200 to 400 tokens, without the flag and with it.
At saturation there are three users for each request that may run, and they hardly pause. The target
is 1.01 times the forwards and the tokens. At half load turns come half as fast as they were served
at saturation. The target is 1.1 times the 99th percentile of the time between tokens.

Flags after `--` go to every server.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tabulate import tabulate

from sglang_gdn_cache.harness.client import Client
from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.contestants import AHEAD, DEFAULT, DENSE, NO_BUFFER, OURS
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server, has_gpu, start_all
from testbed import metrics, next_turns
from testbed.next_turns import BareChat, Chat, Turn
from testbed.pairs import paired
from testbed.real_sizes import write_qwen3_5_4b

REASONING, QUERY, ANSWER, RESULT, STEPS, TURNS = 100, 30, 600, 200, 5, 4
KV_TOKENS, SLOTS, RUNNING = 48000, 80, 8
USERS = 3 * RUNNING
FLAGS = (
    *next_turns.FLAGS,
    "--enable-metrics",
    *("--max-total-tokens", KV_TOKENS),
    *("--max-mamba-cache-size", SLOTS),
    *("--max-running-requests", RUNNING),
)
_EAGER_SCAN = {
    "stock": DEFAULT,
    "stock-dense": DENSE,
    "stock-no-buffer": NO_BUFFER,
    "ours": OURS,
    "ahead": AHEAD,
}
CONTESTANTS = _EAGER_SCAN | {f"{name}-graphed": it.graphed() for name, it in _EAGER_SCAN.items()}

Figures = dict[str, float]


def fill(server: Server) -> None:
    server.flush()
    client = Client(server)
    for _ in range(SLOTS // RUNNING):
        client.ask_together([client.tokens(KV_TOKENS // SLOTS) for _ in range(RUNNING)])


def history(server: Server, case: str, seed: int, scale: int) -> Chat:
    chat = Chat(server, f"{case} {seed}", tools=case == "loop")
    if case == "loop":
        chat.loop(STEPS, 200, RESULT * scale, REASONING)
        chat.send(REASONING + 100)
    else:
        chat.ask(200, REASONING + ANSWER * scale)
    return chat


def first_tokens(servers: dict[str, Server], args: argparse.Namespace) -> dict[str, dict]:
    """For each case and contestant: the query's time, its computed tokens and its ratio."""
    report = {}
    with ThreadPoolExecutor(max(len(servers), RUNNING)) as pool:
        list(pool.map(fill, servers.values()))
        for case in "reply", "loop":
            # The first round is not counted: it compiles the kernels.
            def histories(server: Server, case: str = case) -> list[Chat]:
                with ThreadPoolExecutor(RUNNING) as users:
                    seeds = range(args.rounds + 1)
                    return list(users.map(lambda n: history(server, case, n, args.scale), seeds))

            chats = dict(zip(servers, pool.map(histories, servers.values()), strict=True))
            time.sleep(args.pause)
            turns: dict[str, list[Turn]] = defaultdict(list)
            for seed in range(args.rounds + 1):
                for name in random.Random(seed).sample(list(servers), len(servers)):
                    turns[name].append(chats[name][seed].ask(QUERY, 1))
                    time.sleep(0.2)
            times = {name: [turn.first_token for turn in turns[name][1:]] for name in servers}
            stock = [name for name in servers if name.startswith("stock")]
            best = times[min(stock, key=lambda name: statistics.geometric_mean(times[name]))]
            report[case] = {
                name: {
                    "first token, ms": 1e3 * statistics.geometric_mean(times[name]),
                    "computed tokens": max(turn.computed for turn in turns[name]),
                    "over stock's best": str(paired(times[name], best)),
                }
                for name in servers
            }
    return report


def work(server: Server) -> Figures:
    """SGLang's counts leave the guesses out, so ours are added."""
    metrics.settle(server)
    tokens = metrics.samples(server, "sglang:realtime_tokens_total")
    return {
        "forwards": metrics.total(server, "sglang:cuda_graph_passes_total")
        + metrics.total(server, "sglang:gdn_cache_ahead_forwards_total"),
        "tokens": sum(each.value for each in tokens if each.labels["mode"] != "prefill_cache")
        + metrics.total(server, "sglang:gdn_cache_ahead_tokens_total"),
        "generated": sum(each.value for each in tokens if each.labels["mode"] == "decode"),
        "guesses computed": next_turns.outcomes(server)["computed"],
        "tokens saved": metrics.total(server, "sglang:gdn_cache_ahead_tokens_saved_total"),
    }


def play(server: Server, seed: int, period: float) -> Figures:
    """Run the users' chats. A user's turns are due `period` seconds apart, on average.

    Without a period, work is counted until the first user has done, while the queue is never empty.
    """
    before, began, afters = work(server), time.perf_counter(), []

    def user(number: int) -> list[Turn]:
        rng, turns = random.Random(f"{seed} {number}"), []
        chat = BareChat(server, (seed, number, bool(period)))
        due = began + rng.uniform(0, period)
        for _ in range(TURNS):
            time.sleep(max(due - time.perf_counter(), rng.uniform(0, 0.3)))
            turns.append(chat.ask(rng.randint(20, 100), REASONING + rng.randint(100, 300)))
            due += period * rng.uniform(0.5, 1.5)
        afters.append(work(server) if not (period or afters) else {})
        return turns

    with ThreadPoolExecutor(USERS) as pool:
        chats = list(pool.map(user, range(USERS)))
    seconds, after = time.perf_counter() - began, next(filter(None, afters), work(server))
    done = {name: after[name] - before[name] for name in after}
    generated = done.pop("generated")
    for name in "forwards", "tokens":
        done[f"{name} for 1,000 generated"] = 1e3 * done.pop(name) / generated
    gaps = [gap for turns in chats for turn in turns for gap in turn.gaps]
    return done | {
        "replies": USERS * TURNS,
        "seconds": seconds,
        "first turn's token, ms": 1e3 * statistics.fmean(turns[0].first_token for turns in chats),
        "next turn's token, ms": 1e3
        * statistics.fmean(turn.first_token for turns in chats for turn in turns[1:]),
        "median gap, ms": 1e3 * float(np.median(gaps)),
        "p99 gap, ms": 1e3 * float(np.percentile(gaps, 99)),
        "longest gap, ms": 1e3 * max(gaps),
    }


def loads(servers: dict[str, Server], rounds: int) -> dict[str, dict]:
    """For each load: the means of the last setting with the flag and without, and their ratio."""
    ahead = [name for name in servers if name.startswith("ahead")][-1]
    pair, report, period = [ahead.replace("ahead", "ours"), ahead], {}, 0.0
    for name in pair:
        fill(servers[name])
    for load in "saturated", "half load":
        runs: dict[str, list[Figures]] = defaultdict(list)
        for seed in range(rounds):
            for name in pair[:: -1 if seed % 2 else 1]:
                runs[name].append(play(servers[name], seed, period))
        keys = runs[ahead][0]
        without, with_it = report.setdefault(load, {}).setdefault(pair[0], {}), {}
        for key in keys:
            without[key], with_it[key] = (
                statistics.fmean(run[key] for run in runs[name]) for name in pair
            )
        report[load][ahead] = with_it
        report[load]["ratio"] = {key: with_it[key] / without[key] for key in keys if without[key]}
        period = 2 * without["seconds"] / TURNS
    return report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--cpu", action="store_true", help="serve the wide model on the CPU")
    parser.add_argument("--part", nargs="+", choices=("first", "load"), default=["first", "load"])
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(_EAGER_SCAN))
    parser.add_argument("--rounds", type=positive, default=7, help="of `first`")
    parser.add_argument("--load-rounds", type=positive, default=1)
    parser.add_argument("--scale", type=positive, default=1, help="multiplies answers and results")
    parser.add_argument("--pause", type=positive, default=10, help="seconds before the queries")
    parser.add_argument("flags", nargs="*", help="for every server, after --")
    args = parser.parse_args()
    aheads = [name for name in args.only if name.startswith("ahead")]
    if "first" in args.part and not any(name.startswith("stock") for name in args.only):
        parser.error("`first` needs a setting of stock's")
    if "load" in args.part and not (aheads and aheads[-1].replace("ahead", "ours") in args.only):
        parser.error("`load` needs a setting of ours with the flag, and the same without it")
    if not args.cpu and not has_gpu():
        parser.error("no CUDA GPU is visible to torch; --cpu runs the wide model without one")
    return args


def main() -> None:
    args, report = parse_arguments(), {}
    with workspace() as folder, contextlib.ExitStack() as stack:
        if args.cpu:
            model, flags = small_model(folder, "qwen3_5_wide"), ()
        else:
            model, flags = write_qwen3_5_4b(folder / "model"), ("--load-format", "dummy")
        budget, flags = next_turns.budget(REASONING), (*FLAGS, *flags, *args.flags)
        servers = {
            name: CONTESTANTS[name].plus("chat", **budget).server(model, *flags)
            for name in args.only
        }
        for started in start_all(stack, servers).values():
            started.result()
        for part in args.part:
            found = (
                first_tokens(servers, args) if part == "first" else loads(servers, args.load_rounds)
            )
            report |= found
            for name, rows in found.items():
                cells = [{name: row} | figures for row, figures in rows.items()]
                table = tabulate(cells, "keys", "github", floatfmt=",.3f")
                print(table, end="\n\n", file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
