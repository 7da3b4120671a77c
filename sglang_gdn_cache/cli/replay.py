"""Replay a trace through this cache and through stock SGLang's, without a model or a GPU.

The report gives the trace's span and rate, hit rates, times to first token, the queue, and our lost
tokens by reason. It recommends no flags, and says why, if the trace's times are implausible or if a
tenth of an open loop's requests queue for over 5 s.
"""

import argparse
import json
import logging
import math
import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglang_gdn_cache.cli.values import count, milliseconds, seconds, size, sizes
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.geometry import KV_DTYPES, PRESETS, SSM_DTYPES, load_model
from sglang_gdn_cache.replay.gpus import GPUS, memory_of
from sglang_gdn_cache.replay.search.contestants import (
    CAPPED,
    CONTESTANTS,
    DEFAULT,
    stock_settings,
    with_routers,
    with_write_policies,
)
from sglang_gdn_cache.replay.simulation.costs import Costs, load_costs
from sglang_gdn_cache.replay.traces.mooncake import TIME_UNITS
from sglang_gdn_cache.replay.traces.timing import Timing

if TYPE_CHECKING:
    from sglang_gdn_cache.replay.results import Setup
    from sglang_gdn_cache.replay.search.contestants import Contestant

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_MAX_SECONDS = 7 * 86400
_MAX_REPLICAS = 64
# The defaults of server flags. The recommended flags repeat any that was given another value.
_SERVER_DEFAULTS = {
    "tp_size": 1,
    "page_size": 1,
    "kv_cache_dtype": "auto",
    "mamba_ssm_dtype": None,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, timing, names = parser.add_argument, Timing(), [*CONTESTANTS, CAPPED]
    add("trace", type=Path, help="Mooncake JSONL, or SGLang's request dumps (a .pkl or a folder)")
    add("--json", action="store_true", help="print JSON instead of tables")
    add(
        "--plot",
        type=Path,
        help="a .png, .svg or .pdf file for the plot (default with several sizes: replay.png)",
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
        help=f"make stock_tuned the best of {len(stock_settings())} settings, at one replay each: "
        "the defaults, and combinations of checkpoint strategy, pool ratio and eviction policy",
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
        help="assume that no prompt of a Mooncake trace contains an earlier reply, "
        "as with templates that drop reasoning",
    )

    server = parser.add_argument_group("the server")
    add, memory = server.add_argument, server.add_mutually_exclusive_group(required=True)
    add("--model", required=True, help=f"a config.json, its folder, or {', '.join(PRESETS)}")
    memory.add_argument(
        "--memory",
        nargs="+",
        action="extend",
        type=sizes,
        metavar="SIZE",
        help="what the weights leave for KV and states, summed over one replica's GPUs, "
        "such as 80GB or 64GiB; give several for a plot",
    )
    memory.add_argument(
        "--gpu",
        help="in place of --memory, take 85%% of the GPUs' memory less the weights; "
        f"one of {', '.join(GPUS)}",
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
    add(
        "--host-memory",
        type=size,
        default=0,
        metavar="SIZE",
        help="a host tier of this size, summed over the ranks, and divided between KV and states "
        "as --hicache-size is (default: none)",
    )
    same = "as for the server"
    add(
        "--tp-size",
        type=count,
        help=f"{same}; ranks past the model's KV heads hold copies of KV. qwen3.5-27b has four "
        "heads, kimi-linear one and the other presets two (default: --gpus, or 1)",
    )
    add("--page-size", type=count, default=1, help=f"{same}, a power of 2 up to 256 (default: 1)")
    add(
        "--kv-cache-dtype",
        choices=["auto", *KV_DTYPES],
        default="auto",
        help=f"{same} (default: the model's)",
    )
    add("--mamba-ssm-dtype", choices=SSM_DTYPES, help=f"{same} (default: the model's)")
    add(
        "--chunked-prefill-size",
        type=count,
        default=8192,
        help=f"{same}, a multiple of 64 and of the page size (default: %(default)s)",
    )
    add(
        "--prefill-ms",
        type=milliseconds,
        default=timing.prefill_seconds,
        help="the time from admission to the first token, in an open loop and on the server that "
        f"recorded the trace (default: {timing.prefill_seconds * 1000:g})",
    )
    add(
        "--token-ms",
        type=milliseconds,
        default=timing.token_seconds,
        help="the time between output tokens, in an open loop and on the server that recorded "
        f"the trace (default: {timing.token_seconds * 1000:g})",
    )

    loop = parser.add_argument_group("closed loop, in which a miss costs time")
    add, load = loop.add_argument, loop.add_mutually_exclusive_group().add_argument
    load("--agents", type=count, help="how many conversations run at once, up to 2047")
    load(
        "--ttft",
        type=seconds,
        metavar="SECONDS",
        help="find each contestant's most agents, within a tenth, for which nine in ten first "
        "tokens come this soon; takes about five replays each",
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
        help="the measured window, from 1 s to a week. It follows a warm-up a third as long, "
        "and ends early after 6,000 requests (default: 1800)",
    )
    add("--costs", type=Path, metavar="FILE", help="the cost model, from `sglang-gdn-cache fit`")


def run(args: argparse.Namespace) -> int:
    from sglang_gdn_cache.replay.output import report

    try:
        setup, memories = _setup(args)
        plot = args.plot or (Path("replay.png") if len(memories) > 1 else None)
        if plot:
            _check_plot(plot)
        with redirect_stdout(sys.stderr):
            about, summaries = _replay(args, setup, memories)
    except ReplayError as error:
        print(f"sglang-gdn-cache replay: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if args.json:
        print(json.dumps(about | summaries[0] | {"sizes": summaries}, indent=2))
        for warning in report.warnings_of(summaries):
            print(warning, file=sys.stderr)
    else:
        print(report.heading(about, setup), report.tables(summaries, setup), sep="\n\n")
    if plot:
        report.plot(plot, {args.trace.name: summaries}, closed_loop=setup.agents is not None)
        print(f"The plot is in {plot}", file=sys.stderr)
    return 0


def _setup(args: argparse.Namespace) -> tuple["Setup", list[int]]:
    from sglang_gdn_cache.replay.results import Agents, Setup

    closed = args.agents is not None or args.ttft is not None
    _check(args, closed)
    args.tp_size = args.tp_size or args.gpus or 1
    model = load_model(args.model)
    if args.gpu is not None:
        memories = [memory_of(args.gpu, args.tp_size, args.weights or model.weight_bytes)]
    else:
        memories = list(dict.fromkeys(each for several in args.memory for each in several))
    pause = math.inf if args.max_pause is None else args.max_pause
    setup = Setup(
        model.geometry(args.tp_size, args.kv_cache_dtype, args.mamba_ssm_dtype),
        Timing(args.prefill_ms, args.token_ms),
        args.chunked_prefill_size,
        args.page_size,
        args.host_memory,
        Agents(args.agents or 1, pause, args.seconds or Agents.seconds) if closed else None,
        load_costs(args.costs) if args.costs else Costs(decode_step=args.token_ms),
        args.replicas,
    )
    return setup, memories


def _check(args: argparse.Namespace, closed: bool) -> None:
    from sglang_gdn_cache.replay.search.searches import MAX_AGENTS

    page, chunk = args.page_size, args.chunked_prefill_size
    for_agents = {"--max-pause": args.max_pause, "--seconds": args.seconds, "--costs": args.costs}
    for_agents[CAPPED] = CAPPED in (args.contestants or ()) or None
    for name, value in for_agents.items():
        if value is not None and not closed:
            raise ReplayError(f"{name} needs a closed loop. Give --agents or --ttft.")
    faults = {
        "--chunked-prefill-size must be a multiple of 64.": chunk % 64,
        "--page-size must be 1, 2, 4 and so on up to 256.": 256 % page,
        "--chunked-prefill-size must be a multiple of --page-size.": chunk % page,
        f"--agents is limited to {MAX_AGENTS}.": (args.agents or 0) > MAX_AGENTS,
        f"--replicas is limited to {_MAX_REPLICAS}.": args.replicas > _MAX_REPLICAS,
        "--replicas needs an open loop. Drop --agents or --ttft.": closed and args.replicas > 1,
        f"--seconds must be between 1 and {_MAX_SECONDS}.": args.seconds is not None
        and not 1 <= args.seconds <= _MAX_SECONDS,
        "--weights needs --gpu. --memory is what the weights leave.": args.weights and args.memory,
        "--gpus and --tp-size must agree, since both describe one replica.": args.gpus
        and args.tp_size not in (None, args.gpus),
    }
    for message, found in faults.items():
        if found:
            raise ReplayError(message)


def _contestants(args: argparse.Namespace) -> dict[str, list["Contestant"]]:
    usual = ["gdn"] if args.replicas > 1 else [*DEFAULT, *[CAPPED] * (args.agents is not None)]
    names = list(args.contestants or usual)
    tuned = stock_settings() if args.tune else [CONTESTANTS["stock_tuned"]]
    if args.host_memory:
        tuned = with_write_policies(tuned)
    contestants = {
        name: tuned if name in ("stock_tuned", CAPPED) else [CONTESTANTS[name]]
        for name in names + ["stock_tuned"] * args.tune
    }
    return with_routers(contestants) if args.replicas > 1 else contestants


def _replay(
    args: argparse.Namespace, setup: "Setup", memories: list[int]
) -> tuple[dict[str, Any], list[Any]]:
    from sglang_gdn_cache.replay.output import verdict
    from sglang_gdn_cache.replay.traces.files import read_trace

    trace = read_trace(args.trace, args.block_size, not args.drop_replies, args.time_unit)
    about = verdict.describe(trace, setup) | {
        "tp_size": args.tp_size,
        "host_memory_bytes": args.host_memory,
        "agents": args.agents,
    }
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.getLogger("sglang").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            from sglang_gdn_cache.replay.search.sweep import sweep
        except ModuleNotFoundError as error:
            raise ReplayError(
                f"A replay runs SGLang's own code, but {error.name} is not installed. "
                "The README says how to install it without a GPU."
            ) from error
        ttft_ms = None if args.ttft is None else args.ttft * 1000
        summaries = sweep(trace, setup, memories, _contestants(args), args.jobs, ttft_ms)
    given = [
        f"--{name.replace('_', '-')} {getattr(args, name)}"
        for name, default in _SERVER_DEFAULTS.items()
        if getattr(args, name) != default
    ]
    if args.host_memory:
        gigabytes = max(1, round(args.host_memory / args.tp_size / 1e9))
        given.append(f"--enable-hierarchical-cache --hicache-size {gigabytes}")
    for summary in summaries:
        summary["flags"] = {n: " ".join([f, *given]).strip() for n, f in summary["flags"].items()}
        verdict.judge(summary, about, setup)
    return about, summaries


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ReplayError(f"--plot must end in {', '.join(_PLOT_FORMATS)}; got {path}.")
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ReplayError(f"Cannot write the plot to {path}. Give another --plot.")
