"""Replay a trace through this cache and through stock SGLang's, without a model or a GPU."""

import argparse
import json
import logging
import math
import os
import re
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.contestants import CONTESTANTS, DEFAULT, stock_settings
from sglang_gdn_cache.replay.geometry import PRESETS, load_geometry
from sglang_gdn_cache.replay.timing import Timing

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_MAX_MEMORY = 10**14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, timing = parser.add_argument, Timing()
    add("trace", type=Path, help="Mooncake JSONL, or SGLang's request dumps (a .pkl or a folder)")
    add("--model", required=True, help=f"a config.json, its folder, or {', '.join(PRESETS)}")
    add(
        "--memory",
        required=True,
        nargs="+",
        action="extend",
        type=_sizes,
        metavar="SIZE",
        help="memory for KV and states together, such as 80GB or 64GiB; give several for a plot",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", type=Path, help="where the plot goes (default with several sizes: replay.png)")
    add(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        default=DEFAULT,
        metavar="NAME",
        help=f"any of {', '.join(CONTESTANTS)} (default: {', '.join(DEFAULT)})",
    )
    add(
        "--tune",
        action="store_true",
        help=f"make stock_tuned the best of {len(stock_settings())} settings, each a replay",
    )
    add("--block-size", type=_count, default=512, help="tokens per hash id (default: %(default)s)")
    add(
        "--drop-replies",
        action="store_true",
        help="assume that no prompt of a Mooncake trace contains an earlier reply",
    )
    add(
        "--chunked-prefill-size",
        type=_count,
        default=8192,
        help="as for the server (default: %(default)s)",
    )
    add(
        "--prefill-ms",
        type=_milliseconds,
        default=timing.prefill_seconds,
        help=f"from admission to the first token (default: {timing.prefill_seconds * 1000:g})",
    )
    add(
        "--token-ms",
        type=_milliseconds,
        default=timing.token_seconds,
        help=f"between output tokens (default: {timing.token_seconds * 1000:g})",
    )
    add(
        "--jobs",
        type=_count,
        default=min(os.cpu_count() or 1, 3),
        help="replays to run at once (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from sglang_gdn_cache.replay import report

    memories = list(dict.fromkeys(size for sizes in args.memory for size in sizes))
    plot = args.plot or (Path("replay.png") if len(memories) > 1 else None)
    try:
        if plot:
            _check_plot(plot)
        with redirect_stdout(sys.stderr):
            totals, summaries = _replay(args, memories)
    except ReplayError as error:
        print(f"sglang-gdn-cache replay: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if args.json:
        for summary in summaries:
            summary["recommended_flags"] = summary["flags"][report.recommended(summary)]
        print(json.dumps(totals | summaries[0] | {"sizes": summaries}, indent=2))
    else:
        print("{requests:,} requests, {prompt_tokens:,} prompt tokens\n".format(**totals))
        print(report.tables(summaries))
    if plot:
        report.plot(plot, {args.trace.name: summaries})
        print(f"The plot is in {plot}", file=sys.stderr)
    return 0


def _replay(args: argparse.Namespace, memories: list[int]) -> tuple[dict[str, int], list[Any]]:
    from sglang_gdn_cache.replay.files import read_trace
    from sglang_gdn_cache.replay.results import Setup

    geometry = load_geometry(args.model)
    if args.chunked_prefill_size % 64:
        raise ReplayError("--chunked-prefill-size must be a multiple of 64.")
    setup = Setup(geometry, Timing(args.prefill_ms, args.token_ms), args.chunked_prefill_size)
    trace = read_trace(args.trace, args.block_size, not args.drop_replies)
    contestants: dict[str, Any] = {name: [CONTESTANTS[name]] for name in args.contestants}
    if args.tune:
        contestants["stock_tuned"] = stock_settings()

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.getLogger("sglang").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            from sglang_gdn_cache.replay.sweep import sweep
        except ModuleNotFoundError as error:
            raise ReplayError(
                f"A replay runs SGLang's own code, but {error.name} is not installed. "
                "The README says how to install it without a GPU."
            ) from error
        summaries = sweep(trace, setup, memories, contestants, args.jobs)
    totals = {
        "requests": len(trace),
        "prompt_tokens": sum(request.prompt_len for request in trace),
        "state_bytes": geometry.state_bytes,
        "kv_bytes_per_token": geometry.token_bytes,
    }
    return totals, summaries


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ReplayError(f"--plot must end in {', '.join(_PLOT_FORMATS)}; got {path}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ReplayError(f"Cannot write the plot to {path}. Give another --plot.")


def _sizes(text: str) -> list[int]:
    sizes = []
    for part in text.strip(", ").split(","):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([KMGT])(I?)B?", part.strip().upper())
        if match is None:
            raise argparse.ArgumentTypeError(f"{part!r} is not a size such as 80GB or 64GiB")
        size = float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1)
        if not 1 <= size <= _MAX_MEMORY:
            raise argparse.ArgumentTypeError(f"{part!r} must be above 0 and at most 100TB")
        sizes.append(round(size))
    return sizes


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _milliseconds(text: str) -> float:
    """Returns seconds."""
    try:
        if math.isfinite(value := float(text)) and value >= 0:
            return value / 1000
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds")
