"""Say what running servers' caches lost, why, and what to change, or compare them with a control.

It reads the metrics, so each server needs --enable-metrics. Without --window, the counts are since
each server's start. The exit status is 1 if a server cannot be read.

With a control or several replicas, it prints a table from SGLang's own metrics. Prompt, TTFT and
TPOT are the means of a prompt's length, the time to first token and the time per output token. p50
and p90 are estimated from SGLang's TTFT buckets, of which the first ends at 100 ms unless the
server has --bucket-time-to-first-token. It warns when a side has under 100 requests, or when the
sides' prompts differ in length by more than a quarter.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from sglang_gdn_cache.cli import values
from sglang_gdn_cache.cli.explain import losses, service
from sglang_gdn_cache.cli.explain.ahead import Ahead
from sglang_gdn_cache.cli.explain.figures import Figures, read, watch
from sglang_gdn_cache.cli.explain.holds import Holds
from sglang_gdn_cache.cli.explain.service import Service
from sglang_gdn_cache.cli.remote import RemoteError, base_url
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX


@dataclass(frozen=True)
class Summary(losses.Summary):
    window_seconds: float | None
    held_back: Holds
    prefill_ahead: Ahead
    adjusted_fields: dict[str, int]
    """How often each advisory field of a request was read leniently."""
    service: Service
    replicas: dict[str, Service]
    control: Service | None
    cautions: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls",
        nargs="*",
        default=["http://localhost:30000"],
        metavar="URL",
        help="each replica that runs the cache (default: http://localhost:30000)",
    )
    parser.add_argument(
        "--control",
        nargs="+",
        action="extend",
        default=[],
        metavar="URL",
        help="stock servers with like traffic, to compare them with",
    )
    parser.add_argument(
        "--window",
        type=values.period,
        metavar="TIME",
        help="watch for this long, such as 90s, 10m or 1h, and count only that period. Ctrl-C "
        "ends it early",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print requests, prompt_tokens, cached_tokens, lost_tokens, losses, window_seconds, "
        "held_back, prefill_ahead, adjusted_fields, service, replicas, control and cautions. Times "
        "are in seconds",
    )


def run(args: argparse.Namespace) -> int:
    ours, controls = ([*dict.fromkeys(map(base_url, urls))] for urls in (args.urls, args.control))
    try:
        summary = _summarise(ours, controls, args.window)
    except RemoteError as error:
        print(error, file=sys.stderr)
        return 1
    print(json.dumps(asdict(summary), indent=2) if args.json else _as_text(summary))
    return 0


def _summarise(ours: Sequence[str], controls: Sequence[str], window: float | None) -> Summary:
    servers = read([*ours, *controls])
    for url, figures in servers.items():
        if url in ours and not figures.has_cache:
            raise RemoteError(
                f"{url} has none of the cache's metrics. Add --enable-gdn-cache, or name a stock "
                "server after --control."
            )
        if url in controls and figures.has_cache:
            raise RemoteError(
                f"{url} runs this cache, so it is no control. Name it before --control."
            )
    if window is not None:
        servers, window = watch(servers, window)
    figures = Figures.joined(servers[url] for url in ours)
    served = Service.of(figures)
    control = Service.of(Figures.joined(servers[url] for url in controls)) if controls else None
    adjusted = figures.by(f"{METRIC_PREFIX}adjusted_fields_total", "field")
    return Summary(
        **vars(losses.summarise(figures)),
        window_seconds=window,
        held_back=Holds.of(figures),
        prefill_ahead=Ahead.of(figures),
        adjusted_fields={field: int(count) for field, count in adjusted.items() if count},
        service=served,
        replicas={url: Service.of(servers[url]) for url in ours},
        control=control,
        cautions=service.cautions(served, control, window is not None) if control else [],
    )


def _as_text(summary: Summary) -> str:
    lines = [] if summary.window_seconds is None else [f"In {summary.window_seconds:,.0f} s:"]
    lines += [*summary.lines(), *summary.held_back.lines(), *summary.prefill_ahead.lines()]
    if summary.adjusted_fields:
        counts = ", ".join(f"{name} ({count:,})" for name, count in summary.adjusted_fields.items())
        lines.append(
            f"Request fields that were adjusted to the nearest value that works: {counts}."
        )
    rows = summary.replicas if len(summary.replicas) > 1 else {}
    if summary.control:
        lines += ["", service.table(rows | {"cache": summary.service, "control": summary.control})]
        lines += ["", service.change(summary.service, summary.control), *summary.cautions]
    elif rows:
        lines += ["", service.table(rows | {"all": summary.service})]
    return "\n".join(lines)
