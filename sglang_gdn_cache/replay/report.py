"""A replay's findings as tables and as a plot."""

from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate

from sglang_gdn_cache.replay.results import CEILING

Summaries = Sequence[dict[str, Any]]

# How far stock must lead before it is the recommendation.
_TIE = 0.005
_COLOURS = {
    "gdn": "#0072B2",
    "stock": "#D55E00",
    "stock_tuned": "#E69F00",
    "gdn_greedy_dual": "#009E73",
    "gdn_lru": "#CC79A7",
    "gdn_split": "#56B4E9",
    CEILING: "#777777",
}


def size_label(memory: int) -> str:
    return f"{memory / 1e9:g} GB" if memory >= 1e9 else f"{memory / 1e6:g} MB"


def recommended(summary: dict[str, Any]) -> str:
    """The name of the contestant to launch."""
    rates = summary["hit_rate"]
    return str(max(summary["flags"], key=lambda name: rates[name] + _TIE * (name == "gdn")))


def tables(summaries: Summaries) -> str:
    names = list(summaries[0]["hit_rate"])

    def table(title: str, columns: Sequence[str], cell: Callable[[Any, str], str]) -> str:
        rows = [[size_label(s["memory_bytes"]), *(cell(s, c) for c in columns)] for s in summaries]
        body = tabulate(rows, ["memory", *columns], stralign="right", disable_numparse=True)
        return f"{title}\n{body}"

    parts = [
        table("Hit rate, of prompt tokens", names, lambda s, name: f"{s['hit_rate'][name]:.1%}"),
        table(
            "Uncached tokens per request: median / 90th percentile",
            names,
            lambda s, name: "{median:,} / {p90:,}".format(**s["uncached_per_request"][name]),
        ),
    ]
    if ours := next(iter(summaries[0]["lost_tokens"]), None):
        parts.append(
            table(
                f"Tokens that {ours} prefilled, by reason",
                list(dict.fromkeys(r for s in summaries for r in s["lost_tokens"].get(ours, ()))),
                lambda s, reason: f"{s['lost_tokens'].get(ours, {}).get(reason, 0):,}",
            )
        )
    if any(any(s["refused_requests"].values()) for s in summaries):
        title = "Requests too long for the memory, counted as misses"
        parts.append(table(title, names[:-1], lambda s, name: f"{s['refused_requests'][name]:,}"))
    if "stock_tuned" in names:
        parts.append(_flags("stock_tuned is", summaries, lambda s: "stock_tuned"))
    parts.append(_flags("Recommended flags", summaries, recommended))
    return "\n\n".join(parts)


def _flags(title: str, summaries: Summaries, choose: Callable[[Any], str]) -> str:
    sizes: dict[str, list[str]] = {}
    for summary in summaries:
        flags = summary["flags"][choose(summary)] or "none: SGLang's defaults"
        sizes.setdefault(flags, []).append(size_label(summary["memory_bytes"]))
    if len(sizes) == 1:
        return f"{title}: {next(iter(sizes))}"
    return "\n".join(f"{title}, at {', '.join(at)}: {flags}" for flags, at in sizes.items())


def plot(path: Any, panels: dict[str, Summaries]) -> None:
    """Hit rate against memory, one panel for each trace."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(5.5 * len(panels), 3.8), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, summaries) in zip(row, panels.items(), strict=True):
        summaries = sorted(summaries, key=lambda summary: summary["memory_bytes"])
        sizes = [summary["memory_bytes"] for summary in summaries]
        for name in summaries[0]["hit_rate"]:
            rates = [summary["hit_rate"][name] for summary in summaries]
            style = "--" if name == CEILING else "o-"
            axes.plot(sizes, rates, style, label=name, color=_COLOURS.get(name), markersize=4)
        axes.set_xscale("log")
        axes.set_xticks(sizes, [size_label(size) for size in sizes])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="Memory for KV and states", ylabel="Prompt tokens hit", ylim=(0, None))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *row[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=130)
