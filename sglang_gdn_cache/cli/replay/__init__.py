"""Replay a trace through this cache and through stock SGLang's, without a model or a GPU.

The report gives the trace's span and rate, hit rates, times to first token, the queue, and our lost
tokens by reason. It recommends no flags, and says why, if the trace's times are implausible or if a
tenth of an open loop's requests queue for over 5 s.
"""

import argparse
import json
import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from sglang_gdn_cache.cli.replay import options
from sglang_gdn_cache.cli.replay import setup as setups
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.output import curve, report, verdict
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS, Trace
from sglang_gdn_cache.replay.traces.weka import Client

_PLOT_FORMATS = (".png", ".svg", ".pdf")

add_arguments = options.add_arguments


def run(args: argparse.Namespace) -> int:
    try:
        setups.check_loop(args)
        options.fill_in(args)
        setups.check(args)
        setup, memories = setups.setup_of(args)
        agents = list(dict.fromkeys(args.agents or ()))
        has_curve = len(agents) > 1 and args.ttft is None
        plot = args.plot or (Path("replay.png") if len(memories) > 1 or has_curve else None)
        if plot:
            _check_plot(plot)
        with redirect_stdout(sys.stderr):
            trace = _read(args, setup)
            setup = setups.timed_for(trace, setup, args)
            about, summaries = _replay(args, trace, setup, memories, agents)
    except ReplayError as error:
        print(f"sglang-gdn-cache replay: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if has_curve:
        curve.compare(summaries)
    if args.json:
        print(json.dumps(about | summaries[0] | {"sizes": summaries}, indent=2))
        for warning in report.warnings_of(summaries):
            print(warning, file=sys.stderr)
    else:
        print(report.heading(about, setup), report.tables(summaries, setup), sep="\n\n")
    if plot:
        if has_curve:
            report.plot_curve(plot, summaries)
        else:
            report.plot(plot, {args.trace.name: summaries}, closed_loop=setup.agents is not None)
        print(f"The plot is in {plot}", file=sys.stderr)
    return 0


def _read(args: argparse.Namespace, setup: Setup) -> Trace:
    client = Client(args.context_length or MAX_REQUEST_TOKENS, chats=args.agentx)
    keep_replies = not (args.drop_replies or args.agentx)
    return read_trace(
        args.trace, args.block_size, keep_replies, args.time_unit, setup.timing, client
    )


def _replay(
    args: argparse.Namespace, trace: Trace, setup: Setup, memories: list[int], agents: list[int]
) -> tuple[dict[str, Any], list[Any]]:
    about = verdict.describe(trace, setup) | {
        "tp_size": setup.gpus,
        "host_memory_bytes": args.host_memory,
        "costs_from": setups.costs_source(args) if setup.agents else None,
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
        contestants = setups.contestants_of(args)
        summaries = sweep(
            trace, setup, memories, contestants, args.jobs, ttft_ms, agents, args.tune
        )
    given = setups.common_flags(args, setup)
    for summary in summaries:
        summary["flags"] = {n: " ".join([f, *given]).strip() for n, f in summary["flags"].items()}
        verdict.judge(summary, about, setup)
    return about, summaries


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ReplayError(f"--plot must end in {', '.join(_PLOT_FORMATS)}; got {path}.")
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ReplayError(f"Cannot write the plot to {path}. Give another --plot.")
