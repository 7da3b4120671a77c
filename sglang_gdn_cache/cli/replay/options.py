"""The options of `replay`, and their defaults with and without --agentx."""

import argparse
import os
from pathlib import Path

from sglang_gdn_cache.cli.values import count, milliseconds, ratio, seconds, size, sizes, whole
from sglang_gdn_cache.engine.launch.settings import Settings, flag_of
from sglang_gdn_cache.replay.geometry import KV_DTYPES, PRESETS, SSM_DTYPES
from sglang_gdn_cache.replay.gpus import GPUS, STATIC_FRACTION
from sglang_gdn_cache.replay.search.contestants import CAPPED, CONTESTANTS, DEFAULT, stock_settings
from sglang_gdn_cache.replay.traces.mooncake import TIME_UNITS
from sglang_gdn_cache.replay.traces.timing import Timing

_ACCEPTED = 3.39
DEFAULTS = {
    "page_size": 1,
    "kv_cache_dtype": "auto",
    "qsa_indexer_dtype": "auto",
    "chunked_prefill_size": 8192,
    "mem_fraction_static": STATIC_FRACTION,
    "speculative_num_draft_tokens": 0,
    "seconds": 1800.0,
}
AGENTX = {
    "page_size": 64,
    "kv_cache_dtype": "fp8_e4m3",
    "mamba_ssm_dtype": "bfloat16",
    "chunked_prefill_size": 16384,
    "mem_fraction_static": 0.8,
    "speculative_num_draft_tokens": 4,
    "hicache_write_policy": "write_through_selective",
    "context_length": 262144,
    "max_pause": 300.0,
    "seconds": 3600.0,
}
"""AgentX's rules, and the flags of its typical recipe for Qwen3.5."""


def fill_in(args: argparse.Namespace) -> None:
    """Give its default to each option that was left out and whose default --agentx may change."""
    for name, value in (DEFAULTS | (AGENTX if args.agentx else {})).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    args.accept_length = args.accept_length or min(
        _ACCEPTED, args.speculative_num_draft_tokens or 1
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, timing, names = parser.add_argument, Timing(), list(CONTESTANTS)
    add(
        "trace",
        type=Path,
        help="Mooncake JSONL; or Weka files or SGLang's request dumps, as one file, a folder or an "
        "archive",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add(
        "--plot",
        type=Path,
        help="a .png, .svg or .pdf file for the plot (default with several sizes or "
        "numbers of agents: replay.png)",
    )
    add(
        "--contestants",
        nargs="+",
        choices=names,
        metavar="NAME",
        help=f"any of {', '.join(names)} (default: {', '.join(DEFAULT)}, and with --agents "
        f"{CAPPED}; with --replicas, gdn alone)",
    )
    add(
        "--tune",
        action="store_true",
        help=f"start the search for stock's best from {len(stock_settings())} more settings, at "
        "one replay each: the defaults, and combinations of checkpoint strategy, pool ratio and "
        "eviction policy",
    )
    add(
        "--jobs",
        type=count,
        default=min(os.cpu_count() or 1, 3),
        help="replays to run at once, each in a process (default: one a core, up to 3)",
    )

    add = parser.add_argument_group("the trace").add_argument
    add(
        "--block-size",
        type=count,
        default=512,
        help="tokens per hash id in a Mooncake trace (default: %(default)s)",
    )
    add(
        "--time-unit",
        choices=TIME_UNITS,
        default="ms",
        help="the unit of a Mooncake trace's timestamps (default: ms)",
    )
    add(
        "--drop-replies",
        action="store_true",
        help="assume that no prompt of a Mooncake or Weka trace contains an earlier reply, "
        "as with templates that drop reasoning",
    )

    add(
        "--context-length",
        type=count,
        help="leave out the Weka sessions that ever grow longer (default: no limit)",
    )

    server = parser.add_argument_group("the server")
    add, host = server.add_argument, server.add_mutually_exclusive_group().add_argument
    add("--model", required=True, help=f"a config.json, its folder, or {', '.join(PRESETS)}")
    add(
        "--memory",
        nargs="+",
        action="extend",
        type=sizes,
        metavar="SIZE",
        help="what the weights leave for KV and states, summed over one replica's GPUs, "
        "such as 80GB or 64GiB; give several for a plot",
    )
    add(
        "--gpu",
        help="the card, from which follow the costs and, without --memory, the memory; "
        f"one of {', '.join(GPUS)}",
    )
    add(
        "--mem-fraction-static",
        type=ratio,
        help="with --gpu, the part of it that weights, KV and states get "
        f"(default: {STATIC_FRACTION})",
    )
    add("--gpus", type=count, help="how many GPUs the replica has; the same as --tp-size")
    add(
        "--replicas",
        type=count,
        default=1,
        help="compare routers in an open loop over this many replicas, up to 64, "
        "each with all of --memory and --host-memory (default: 1)",
    )
    add(
        "--weights",
        type=size,
        metavar="SIZE",
        help="with --gpu, the size of the weights (default: the folder's .safetensors, "
        "or two bytes for each parameter in a preset's name)",
    )
    host(
        "--host-memory",
        type=size,
        default=0,
        metavar="SIZE",
        help="a host tier of this size, summed over the ranks, and divided between KV and states "
        "as --hicache-size is (default: none)",
    )
    same = "as for the server"
    host("--hicache-ratio", type=ratio, default=0.0, help=f"a host tier, {same}")
    add(
        "--hicache-write-policy",
        choices=("write_through", "write_through_selective", "write_back"),
        help=f"{same}; stock's best chooses its own (default: write_through)",
    )
    add("--max-running-requests", type=count, help=f"{same}; stock_capped chooses its own")
    add(
        "--speculative-num-draft-tokens",
        type=whole,
        help="speculate with an MTP draft. A running request then keeps this many more states, "
        "and the draft one more layer of KV (default: 0, for no speculation)",
    )
    add(
        "--accept-length",
        type=ratio,
        help="the mean tokens that a speculating step yields. Give 1 with costs that `fit` took "
        "from a speculating server (default: 3.39, as in AgentX, and at most the drafts)",
    )
    add(
        flag_of("max_hold_seconds"),
        type=whole,
        metavar="SECONDS",
        help=f"{same} (default: {Settings().max_hold_seconds})",
    )
    add(
        "--tp-size",
        type=count,
        help=f"{same}; ranks past the model's KV heads hold copies of KV. qwen3.5-27b has four "
        "heads, kimi-linear one and the other presets two (default: --gpus, or 1)",
    )
    add(
        "--page-size",
        type=count,
        help=f"{same}, a power of 2 up to 256 (default: 1; always 64 with sparse attention)",
    )
    add(
        "--kv-cache-dtype",
        choices=["auto", *KV_DTYPES],
        help=f"{same} (default: the model's)",
    )
    add(
        "--qsa-indexer-dtype",
        choices=["auto", "bfloat16", "fp8_e4m3"],
        help=f"{same}, for a model with sparse attention (default: bfloat16)",
    )
    add("--mamba-ssm-dtype", choices=SSM_DTYPES, help=f"{same} (default: the model's)")
    add(
        "--chunked-prefill-size",
        type=count,
        help=f"{same}, a multiple of 64 and of the page size (default: 8192)",
    )
    add(
        "--prefill-ms",
        type=milliseconds,
        help="the time from admission to the first token, in an open loop and on the server that "
        f"recorded the trace (default: {timing.prefill_seconds * 1000:g}, or in an open loop "
        "that of --gpu)",
    )
    add(
        "--token-ms",
        type=milliseconds,
        help="the time between output tokens, in an open loop and on the server that recorded "
        f"the trace (default: {timing.token_seconds * 1000:g}, or in an open loop that of --gpu)",
    )

    add = parser.add_argument_group("closed loop, in which a miss costs time").add_argument
    add(
        "--agents",
        nargs="+",
        action="extend",
        type=count,
        help="how many conversations run at once, up to 2047; give several for AgentX's curve. "
        "With --ttft, the agents of a whole fleet, for which to find the GPUs",
    )
    recipe = " ".join(f"{flag(name)} {value}" for name, value in AGENTX.items())
    add(
        "--agentx",
        action="store_true",
        help="follow the rules of SemiAnalysis's AgentX, and default to its typical recipe: "
        f"{recipe}, and --max-running-requests at twice the agents",
    )
    add(
        "--ttft",
        type=seconds,
        metavar="SECONDS",
        help="find each contestant's most agents, within a tenth, for which nine in ten first "
        "tokens come this soon; takes about seven searches each",
    )
    add(
        "--max-pause",
        type=seconds,
        metavar="SECONDS",
        help="cap the pauses between turns (default: no cap)",
    )
    add(
        "--seconds",
        type=seconds,
        help="the measured window, from 1 s to a week. Without --agentx, it follows a warm-up "
        "a third as long, and ends early after 6,000 requests (default: 1800)",
    )
    add("--costs", type=Path, metavar="FILE", help="the cost model, from `sglang-gdn-cache fit`")
