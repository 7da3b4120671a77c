"""A replay's findings as tables and as a plot."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

from tabulate import tabulate

from sglang_gdn_cache.replay.output import curve
from sglang_gdn_cache.replay.output.curve import Summaries
from sglang_gdn_cache.replay.output.verdict import size_label
from sglang_gdn_cache.replay.results import CEILING, Setup
from sglang_gdn_cache.replay.search.contestants import CAPPED, SPLIT, TUNED, Router

COLOURS = {
    "gdn": "#0072B2",
    "stock": "#D55E00",
    TUNED: "#E69F00",
    CAPPED: "#882255",
    "gdn_greedy_dual": "#009E73",
    "gdn_lru": "#CC79A7",
    SPLIT: "#56B4E9",
    "gdn_unified": "#332288",
    CEILING: "#777777",
}


def heading(about: dict[str, Any], setup: Setup) -> str:
    rate = about["requests_per_second"]
    lines = [
        "{requests:,} requests, {prompt_tokens:,} prompt tokens".format(**about),
        "{conversations:,} conversations over {span_seconds:,.1f} s".format(**about)
        + (f", {rate:,.2f} requests a second" if rate else ""),
        "At --tp-size {tp_size}, a state takes {state_bytes:,} bytes and a token "
        "{kv_bytes_per_token:,}".format(**about),
    ]
    if agents := setup.agents:
        cap = "the trace's pauses" if agents.max_pause == math.inf else "pauses capped at {:g} s"
        rules = ", under AgentX's rules" * agents.agentx
        lines.append(f"Closed loop{rules}: {cap.format(agents.max_pause)}")
        costs = [f"{name} {value:.3g}" for name, value in vars(setup.costs).items()]
        lines.append(f"Costs in seconds, {about['costs_from']}: {', '.join(costs)}")
        if setup.drafts:
            lines.append(
                f"A decode step verifies {setup.drafts} tokens and yields {setup.accepted:g}"
            )
    elif setup.replicas > 1:
        lines.append(f"Open loop over {setup.replicas} replicas, each with the memory below")
    else:
        lines.append("Open loop: a miss costs no time. With --agents it does")
    if not setup.agents:
        prefill, token = setup.timing.prefill_seconds * 1000, setup.timing.token_seconds * 1000
        lines.append(f"A prefill takes {prefill:.4g} ms and an output token {token:.3g}")
    return "\n".join([*lines, "Left out: " + "; ".join(about["left_out"])])


def warnings_of(summaries: Summaries) -> list[str]:
    found = (warning for summary in summaries for warning in summary.get("warnings", ()))
    return [f"Warning: {warning}" for warning in dict.fromkeys(found)]


def _label(summary: dict[str, Any]) -> str:
    agents = f", {summary['agents']:,} agents" if summary.get("agents") else ""
    return size_label(summary["memory_bytes"]) + agents


def tables(summaries: Summaries, setup: Setup) -> str:
    names = list(summaries[0]["hit_rate"])

    def table(title: str, columns: Sequence[str], cell: Callable[[Any, str], str]) -> str:
        rows = [[_label(s), *(cell(s, c) for c in columns)] for s in summaries]
        body = tabulate(rows, ["memory", *columns], stralign="right", disable_numparse=True)
        return f"{title}\n{body}"

    def row(title: str, field: str, cell: Callable[[Any], str]) -> str:
        return table(title, names[:-1], lambda s, name: cell(s[field][name]))

    parts = []
    if "gpus_needed" in summaries[0]:
        title = f"GPUs that meet the target, in replicas of {setup.gpus}"
        parts.append(row(title, "gpus_needed", lambda gpus: f"{gpus:,}" if gpus else "none"))
    if "agents_that_fit" in summaries[0]:
        title = "Agents that fit on a replica, and at which the figures below are taken"
        parts.append(row(title, "agents_that_fit", "{:,}".format))
    if setup.agents:
        parts.append(row("Prompt tokens a second", "prompt_tokens_per_second", "{:,.0f}".format))
        title = (
            "AgentX: tokens a second for each GPU / for nine in ten users / the same, end to end"
        )
        shape = "{tokens_per_second_per_gpu:,.0f} / {interactivity:,.1f} / {e2e_interactivity:,.1f}"
        parts.append(row(title, "agentx", lambda scores: shape.format(**scores)))
    if "gdn_over" in summaries[0]:
        title = "The throughput of gdn over a rival's, at the end-to-end interactivity of gdn"
        parts.append(table(title, list(curve.RIVALS), _ratio))
    parts += [
        table("Hit rate, of prompt tokens", names, lambda s, name: f"{s['hit_rate'][name]:.1%}"),
        table(
            "Uncached tokens per request: median / 90th percentile",
            names,
            lambda s, name: "{median:,} / {p90:,}".format(**s["uncached_per_request"][name]),
        ),
        row("Reusable tokens lost", "reusable_tokens_lost", "{:,}".format),
        row(
            "Seconds to the first token: median / 90th / 99th percentile / longest",
            "ttft_ms",
            lambda ms: " / ".join(f"{v / 1000:,.{int(v < 10_000)}f}" for v in ms.values()),
        ),
        row(
            "Requests in the queue: mean / most / still waiting at the end",
            "queue",
            lambda queue: "{mean:,.1f} / {max:,} / {at_end:,}".format(**queue),
        ),
    ]
    if setup.replicas > 1:
        title = "Requests that went to the busiest replica"
        parts.append(row(title, "busiest_replica_share", "{:.1%}".format))
    if setup.has_host:
        title = "Moved to and from the host, for each request"
        parts.append(row(title, "moved_bytes_per_request", size_label))
    # With replicas, show the lost tokens under each router.
    for ours in list(summaries[0]["lost_tokens"])[: len(Router) if setup.replicas > 1 else 1]:
        lost = [summary["lost_tokens"].get(ours, {}) for summary in summaries]
        parts.append(
            table(
                f"Tokens that {ours} prefilled, by reason",
                list(dict.fromkeys(reason for each in lost for reason in each)),
                partial(_lost, ours),
            )
        )
    if any(any(s["refused_requests"].values()) for s in summaries):
        title = "Requests too long for the memory, counted as misses"
        parts.append(row(title, "refused_requests", "{:,}".format))
    for name in names:
        if name.partition("/")[0] in (SPLIT, TUNED, CAPPED):
            parts.append(_flags(f"{name} is", summaries, [s["flags"][name] for s in summaries]))
    parts += warnings_of(summaries)
    recommended = [summary.get("recommended_flags") for summary in summaries]
    parts.append(_flags("Recommended flags", summaries, recommended))
    return "\n\n".join(filter(None, parts))


def _ratio(summary: dict[str, Any], rival: str) -> str:
    ratio = summary["gdn_over"][rival]
    return "no point so fast" if ratio is None else f"{ratio:.2f}"


def _lost(name: str, summary: dict[str, Any], reason: str) -> str:
    return f"{summary['lost_tokens'].get(name, {}).get(reason, 0):,}"


def _flags(title: str, summaries: Summaries, choices: Sequence[str | None]) -> str:
    sizes: dict[str, list[str]] = {}
    for summary, flags in zip(summaries, choices, strict=True):
        if flags is not None:
            sizes.setdefault(flags or "none: SGLang's defaults", []).append(_label(summary))
    if len(sizes) == 1 and None not in choices:
        return f"{title}: {next(iter(sizes))}"
    return "\n".join(f"{title}, at {'; '.join(at)}: {flags}" for flags, at in sizes.items())


def plot(path: Any, panels: dict[str, Summaries], closed_loop: bool = False) -> None:
    """Hit rate, or in closed loop throughput, against memory: one panel for each trace."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    field, label, ticks = (
        ("prompt_tokens_per_second", "Prompt tokens a second", EngFormatter())
        if closed_loop
        else ("hit_rate", "Prompt tokens hit", PercentFormatter(1, decimals=0))
    )
    figure = Figure(figsize=(5.5 * len(panels), 3.8), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, summaries) in zip(row, panels.items(), strict=True):
        summaries = sorted(summaries, key=lambda summary: summary["memory_bytes"])
        sizes = [summary["memory_bytes"] for summary in summaries]
        for name in summaries[0][field]:
            rates = [summary[field][name] for summary in summaries]
            style = "--" if name == CEILING else "o-"
            axes.plot(sizes, rates, style, label=name, color=COLOURS.get(name), markersize=4)
        axes.set_xscale("log")
        axes.set_xticks(sizes, [size_label(size) for size in sizes])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(copy(ticks))
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="Memory for KV and states", ylabel=label, ylim=(0, None))
    _save(figure, path)


def plot_curve(path: Any, summaries: Summaries) -> None:
    """Throughput against each user's speed, with a point for each number of agents."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = {"e2e_interactivity": "from the request", "interactivity": "from the first token"}
    summaries = sorted(summaries, key=lambda summary: summary["agents"])
    for axes, (field, since) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in summaries[0]["agentx"]:
            scores = [summary["agentx"][name] for summary in summaries]
            points = [(each[field], each["tokens_per_second_per_gpu"]) for each in scores]
            axes.plot(*zip(*points, strict=True), "o-", label=name, color=COLOURS[name], ms=4)
            for summary, point in zip(summaries, points, strict=True) if name == "gdn" else ():
                axes.annotate(summary["agents"], point, (4, 4), textcoords="offset points")
        axes.yaxis.set_major_formatter(EngFormatter())
        label = f"Tokens a second for nine in ten users, {since}"
        axes.set(xlabel=label, ylabel="Tokens a second for each GPU", xlim=(0, None))
        axes.margins(y=0.1)
        axes.set_ylim(bottom=0)
    _save(figure, path)


def _save(figure: Any, path: Any) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=130)
