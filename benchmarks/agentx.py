"""Run AgentX's own client against live servers, and replay the same load for each of them.

The client is `agentx` from `pip install agentx-harness==1.0.12`, in an environment of its own.
Every server gets the benchmark's typical recipe, with a host tier. Stock's best is whichever of its
settings computes the fewest tokens.

With --model, the Weka files are sent at full size, by all of AgentX's rules. Give the flags that
the model needs, such as --tp-size, after `--`. That has not been run yet, for want of a GPU.
Without it, a small model runs on the CPU, and the files are scaled down: one block in --scale is
kept, times are divided by it, and replies have 20 tokens. Only that run is replayed.

Exits with 1 if a request fails, if ours computes over 0.6 of the tokens of stock's best, or if the
replay misses a hit rate by over three points.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from sglang_gdn_cache.cli.values import count, ratio
from sglang_gdn_cache.cpu import budget
from sglang_gdn_cache.harness.command import workspace
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server
from sglang_gdn_cache.replay.fit import Probe, fit
from sglang_gdn_cache.replay.geometry import load_model
from sglang_gdn_cache.replay.results import Agents, Setup
from sglang_gdn_cache.replay.search.contestants import CAPPED, CONTESTANTS, Contestant
from sglang_gdn_cache.replay.simulation.costs import Costs
from sglang_gdn_cache.replay.simulation.run import replay
from sglang_gdn_cache.replay.traces.containers import members
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.weka import Client

MOST_COMPUTED, TOLERANCE = 0.6, 0.03
DRAFTS, ACCEPTED, PAGE, CONTEXT, IDLE_SECONDS = 4, 3.39, 64, 262_144, 300
RECIPE = (
    *("--page-size", PAGE, "--enable-hierarchical-cache", "--enable-cache-report"),
    *("--speculative-algorithm", "NEXTN", "--speculative-num-steps", DRAFTS - 1),
    *("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", DRAFTS),
    *("--stream-interval", 50, "--scheduler-recv-interval", 10, "--enable-metrics"),
)
FULL_SIZE = (
    *("--kv-cache-dtype", "fp8_e4m3", "--mamba-ssm-dtype", "bfloat16"),
    *("--mem-fraction-static", 0.8, "--tokenizer-worker-num", 6),
    *("--chunked-prefill-size", 16384, "--max-prefill-tokens", 16384),
)
VARIABLES = {
    "SGLANG_SIMULATE_ACC_LEN": str(ACCEPTED),
    "SGLANG_SIMULATE_ACC_METHOD": "match-expected",
    "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
    "SGLANG_TIMEOUT_KEEP_ALIVE": "1800",
}
SMALL_CHUNK, SMALL_REPLY, SMALL_WARM_UP = 512, 20, 2


def settings(args: argparse.Namespace) -> dict[str, Contestant]:
    best = CONTESTANTS[CAPPED].plus(enable_unified_memory=None, hicache_write_policy="write_back")
    recipe = {name: CONTESTANTS[name] for name in ("gdn", "stock")}
    found = {name: each.plus(hicache_write_policy=args.policy) for name, each in recipe.items()}
    found |= {f"stock_{r:g}": best.plus(mamba_full_memory_ratio=r) for r in args.stock_ratios}
    return {name: each for name, each in found.items() if name in (args.only or found)}


def shrunk(entries: list[dict], scale: int, tails: bool) -> list[dict]:
    """Keep one block in `scale`, and the requests that then still add two blocks.

    With `tails`, a prompt keeps its last part of a block, which the next turn rewrites.
    """
    kept, last = [], set()
    for entry in entries:
        times = ("t", "api_time", "think_time", "ttft")
        entry = entry | {name: entry[name] / scale for name in times if entry.get(name)}
        if "requests" in entry:
            entry |= {"tool_tokens": 0, "system_tokens": 0}
            entry["duration_ms"] = entry["duration_ms"] and entry["duration_ms"] // scale
            if requests := shrunk(entry["requests"], scale, tails):
                kept.append(entry | {"requests": requests})
        elif len(set(ids := entry["hash_ids"][scale - 1 :: scale]) - last) >= 2:
            length = PAGE * len(ids) + tails * (entry["in"] % PAGE)
            kept.append(entry | {"hash_ids": ids, "in": length, "out": SMALL_REPLY})
            last = set(ids)
    return kept


def unpack(args: argparse.Namespace, folder: Path) -> None:
    """Write the sessions into `folder`, which is the form that the client reads."""
    folder.mkdir()
    sessions = (json.load(stream) for _, stream in members(args.traces))
    for number, session in enumerate(sorted(sessions, key=lambda each: each["id"])):
        if not args.model:
            requests = shrunk(session["requests"], args.scale, args.tails)
            if len(requests) < 4 or max(r.get("in", 0) for r in requests) > CONTEXT // args.scale:
                continue
            session |= {"requests": requests, "tool_tokens": 0, "system_tokens": 0}
        (folder / f"{number:05}.json").write_text(json.dumps(session))


def client_of(args: argparse.Namespace, model: Path, folder: Path) -> tuple[list, dict[str, str]]:
    """Return the client's options and variables that depend on the scale."""
    if args.model:
        return ["--tokenizer", args.model, "--max-context-length", CONTEXT], {}
    # With no hub to ask, the client takes a tokenizer only from the hub's cache.
    cached, revision = folder / "hub" / "models--local--small", "0" * 40
    shutil.copytree(model, cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(revision)
    options = ["--tokenizer", "local/small", "--unsafe-override", "--workers-max", 1]
    options += ["--record-processors", 1, "--warmup-requests-per-lane", SMALL_WARM_UP]
    options += ["--trace-idle-gap-cap-seconds", IDLE_SECONDS / args.scale]
    variables = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    variables |= {"AIPERF_DATASET_WEKA_PARALLEL_WORKERS": "1", "OMP_NUM_THREADS": "1"}
    return options, variables


def send(args: argparse.Namespace, server: Server, client: tuple, traces: Path, out: Path) -> dict:
    command = [args.client, "profile", "--url", server.url, "--model", server.model, *client[0]]
    command += ["--input-file", traces, "--custom-dataset-type", "weka_trace", "--ui", "none"]
    command += ["--concurrency", args.agents, "--benchmark-duration", args.seconds]
    command += ["--no-gpu-telemetry", "--no-server-metrics", "--output-artifact-dir", out]
    patience = {f"AIPERF_SERVICE_{step}_TIMEOUT": "300" for step in ("REGISTRATION", "START")}
    variables = os.environ | patience | client[1] | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    out.mkdir(parents=True, exist_ok=True)
    done = subprocess.run([*map(str, command)], env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The client failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    lines = (out / "profile_export.jsonl").read_text().splitlines()
    records = [r for r in map(json.loads, lines) if r["metadata"]["benchmark_phase"] == "profiling"]
    answered = [r["metrics"] for r in records if not r.get("error")]

    def total(name: str) -> int:
        return sum(each[name]["value"] for each in answered if name in each)

    tokens, cached = total("usage_prompt_tokens"), total("usage_prompt_cache_read_tokens")
    return {
        "requests": len(answered),
        "errors": len(records) - len(answered),
        "prompt_tokens_per_second": tokens / args.seconds,
        "computed_per_request": (tokens - cached) / len(answered),
        "hit_rate": cached / tokens,
    }


def predict(
    args: argparse.Namespace, model: Path, traces: Path, contestant: Contestant, costs: Costs
) -> float:
    """Return the replay's hit rate. `fit` has timed output tokens, so a step yields one."""
    agents = Agents(args.agents, IDLE_SECONDS / args.scale, args.seconds, True, SMALL_WARM_UP)
    setup = Setup(load_model(str(model)).geometry(), agents=agents, costs=costs)
    setup = replace(setup, chunk_tokens=SMALL_CHUNK, page_size=PAGE, drafts=DRAFTS)
    setup = replace(setup, host_ratio=args.hicache_ratio)
    trace = read_trace(traces, keep_replies=False, client=Client(chats=True))
    outcome = replay(trace, setup, args.pool_mb << 20, contestant)
    return outcome.total / sum(sent.prompt_len for sent in outcome.served)


def measure(args: argparse.Namespace, folder: Path) -> list[dict]:
    model, traces = args.model or small_model(folder, "qwen3_5_mtp"), folder / "traces"
    unpack(args, traces)
    client, rows = client_of(args, model, folder), []
    flags = [*RECIPE, "--hicache-ratio", args.hicache_ratio]
    flags += ["--max-running-requests", 2 * args.agents]
    flags += FULL_SIZE if args.model else ("--chunked-prefill-size", SMALL_CHUNK)
    variables = VARIABLES | ({} if args.model else {budget.VARIABLE: str(args.pool_mb)})
    for name, contestant in settings(args).items():
        out, own = (args.out or folder) / name, [*contestant.flags(), *args.flags]
        out.mkdir(parents=True, exist_ok=True)
        env = variables | contestant.environment
        with Server(model, *flags, *own, env=env, log=out / "server.log") as server:
            row = {"contestant": name} | send(args, server, client, traces, out)
            if is_replayed := not (args.model or args.tails):
                costs = fit(Probe(server.url), 2048, 2, SMALL_CHUNK)
        if is_replayed:
            row["replayed_hit_rate"] = predict(args, model, traces, contestant, costs)
        print(row, file=sys.stderr)
        rows.append(row)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="Weka files, one session in each: a folder or an archive")
    add("--client", default="agentx", help="the client's executable")
    add("--model", help="a model with an MTP head, to run at full size on the GPUs")
    add("--agents", type=count, default=8)
    add("--seconds", type=count, help="the measured window (default: 3600, or 120 on a CPU)")
    add("--hicache-ratio", type=ratio, default=0.9)
    add("--policy", default="write_back", help="the recipe's --hicache-write-policy")
    add("--stock-ratios", nargs="+", type=ratio, default=[0.5, 0.9], help="stock's pool ratios")
    add("--only", nargs="+", help="run only these: gdn, stock, or stock_ and a ratio")
    add("--scale", type=count, default=32)
    add("--tails", action="store_true", help="end scaled prompts inside a block; none is replayed")
    add("--pool-mb", type=count, default=12, help="the memory for KV and states on a CPU")
    add("--out", type=Path, help="a folder that keeps the logs and the client's reports")
    add("--json", action="store_true", help="print JSON in place of the table")
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    args = parser.parse_args(own)
    args.flags = sys.argv[len(own) + 2 :]
    args.seconds = args.seconds or (3600 if args.model else 120)
    if shutil.which(args.client) is None:
        parser.error("install agentx-harness==1.0.12, and name its `agentx` with --client")
    with workspace() as folder:
        rows = measure(args, Path(folder))
    print(json.dumps(rows, indent=2) if args.json else tabulate(rows, "keys", "github", ".4g"))
    computed = {row["contestant"]: row["computed_per_request"] for row in rows}
    ours = computed.pop("gdn", 0)
    share = ours / min(computed.values()) if computed else 0
    if share:
        print(f"Ours computes {share:.2f} of the tokens of stock's best.", file=sys.stderr)
    error = max(abs(r["hit_rate"] - r.get("replayed_hit_rate", r["hit_rate"])) for r in rows)
    return int(any(row["errors"] for row in rows) or share > MOST_COMPUTED or error > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
