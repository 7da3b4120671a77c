"""How well servers served, by the metrics that SGLang has with any cache."""

from collections.abc import Mapping
from dataclasses import dataclass

from tabulate import tabulate

from sglang_gdn_cache.cli.explain.figures import Figures

_FIRST_TOKEN = "sglang:time_to_first_token_seconds"
# With fewer requests a 90th percentile rests on under ten of them.
_FEW_REQUESTS = 100
_UNLIKE_PROMPTS = 1.25


@dataclass(frozen=True)
class Service:
    """Times are in seconds. A figure is None if no request gave one."""

    requests: int
    aborted: int
    mean_prompt_tokens: float | None
    hit_rate: float | None
    ttft_mean: float | None
    ttft_p50: float | None
    ttft_p90: float | None
    tpot_mean: float | None

    @classmethod
    def of(cls, figures: Figures) -> "Service":
        requests = figures.total("sglang:num_requests_total")
        tokens = figures.total("sglang:prompt_tokens_total")
        return cls(
            requests=int(requests),
            aborted=int(figures.total("sglang:num_aborted_requests_total")),
            mean_prompt_tokens=tokens / requests if requests else None,
            hit_rate=figures.total("sglang:cached_tokens_total") / tokens if tokens else None,
            ttft_mean=figures.mean(_FIRST_TOKEN),
            ttft_p50=figures.quantile(_FIRST_TOKEN, 0.5),
            ttft_p90=figures.quantile(_FIRST_TOKEN, 0.9),
            tpot_mean=figures.mean("sglang:request_time_per_output_token_seconds"),
        )


def cautions(ours: Service, control: Service, has_window: bool) -> list[str]:
    """What makes the two sides unfit to compare."""
    found = []
    if not has_window:
        found.append(
            "Each side is counted since its own start. Add --window to compare one period."
        )
    if (fewest := min(ours.requests, control.requests)) < _FEW_REQUESTS:
        found.append(f"One side has had only {fewest} requests, which is too few to judge by.")
    sizes = ours.mean_prompt_tokens or 0, control.mean_prompt_tokens or 0
    if 0 < _UNLIKE_PROMPTS * min(sizes) < max(sizes):
        found.append("The two sides' prompts differ in length, so their traffic is not alike.")
    return found


def table(rows: Mapping[str, Service]) -> str:
    def ms(seconds: float | None) -> float | None:
        return None if seconds is None else 1000 * seconds

    cells = [
        (
            *(name, each.requests, each.aborted, each.mean_prompt_tokens, each.hit_rate),
            *map(ms, (each.ttft_mean, each.ttft_p50, each.ttft_p90, each.tpot_mean)),
        )
        for name, each in rows.items()
    ]
    headers = "", "Requests", "Aborted", "Prompt", "Cached", "TTFT ms", "p50", "p90", "TPOT ms"
    formats = "", "", "", ",.0f", ".1%", ",.0f", ",.0f", ",.0f", ".1f"
    return tabulate(cells, headers, "plain", floatfmt=formats, intfmt=",", missingval="-")


def change(ours: Service, control: Service) -> str:
    """One sentence on how our side differs from the control."""
    if ours.hit_rate is None or control.hit_rate is None:
        return "There is nothing to compare."
    times = {
        "mean time to first token": (ours.ttft_mean, control.ttft_mean),
        "its 90th percentile": (ours.ttft_p90, control.ttft_p90),
        "time per output token": (ours.tpot_mean, control.tpot_mean),
    }
    parts = [f"hit rate {100 * (ours.hit_rate - control.hit_rate):+.1f} points"]
    parts += [f"{name} {a / b - 1:+.0%}" for name, (a, b) in times.items() if a and b]
    return f"Against the control: {', '.join(parts)}."
