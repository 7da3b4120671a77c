"""A replay's description of its trace, its warnings, and the flags that it recommends."""

from typing import Any

from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.traces.conversations import conversations_of, implausible_times
from sglang_gdn_cache.replay.traces.trace import Trace

Summary = dict[str, Any]

# How far stock must lead before it is the recommendation: in hit rate, and as a ratio.
_TIE, _RATIO_TIE = 0.005, 1.02
# A server counts as overloaded once the 90th, or the 99th, percentile of waits is this long.
_QUEUE_MS, _TAIL_MS = 5_000, 30_000


def size_label(memory: int) -> str:
    return f"{memory / 1e9:.4g} GB" if memory >= 1e9 else f"{memory / 1e6:.4g} MB"


def _left_out(trace: Trace, setup: Setup) -> list[str]:
    has_messages = trace[0].last_message is not None
    return [
        "the checkpoints that hints add"
        if has_messages
        else "the checkpoints that chat markers and hints add, since a trace has neither",
        "the spread of accepted tokens" if setup.drafts else "speculative decoding",
    ]


def describe(trace: Trace, setup: Setup) -> dict[str, Any]:
    """The fields of `--json` that hold for every memory size."""
    span, geometry = trace[-1].seconds - trace[0].seconds, setup.geometry
    peak = setup.timing.peak(
        trace, lambda r: geometry.state_bytes + (r.prompt_len + r.output_len) * geometry.token_bytes
    )
    return {
        "requests": len(trace),
        "prompt_tokens": sum(request.prompt_len for request in trace),
        "state_bytes": geometry.state_bytes,
        "kv_bytes_per_token": geometry.token_bytes,
        "conversations": len(conversations_of(trace)),
        "span_seconds": span,
        "requests_per_second": len(trace) / span if span else None,
        "peak_running_bytes": peak,
        "implausible_times": implausible_times(trace),
        "left_out": _left_out(trace, setup),
        "replicas": setup.replicas,
        "costs": setup.costs.to_json() if setup.agents else None,
    }


def judge(summary: Summary, about: dict[str, Any], setup: Setup) -> None:
    """Add `warnings` and `recommended_flags`, which is None if the findings support none."""
    name, size = _best(summary, setup), size_label(summary["memory_bytes"])
    ttft, queue = summary["ttft_ms"][name], summary["queue"][name]
    stoppers, cautions = [], []
    if about["implausible_times"]:
        stoppers.append(about["implausible_times"])
    elif not summary["measured_requests"][name]:
        stoppers.append("No request was answered within the window. Raise --seconds.")
    elif not summary.get("agents_that_fit", {name: 1})[name]:
        stoppers.append(
            f"At {size}, even one agent's 90th percentile is {ttft['p90'] / 1000:.3g} s. "
            "Raise --ttft."
        )
    elif not setup.agents and ttft["p90"] > _QUEUE_MS + setup.timing.prefill_seconds * 1000:
        stoppers.append(
            f"The load overwhelms {size}: even with {name}, up to {queue['max']:,} requests queue "
            f"and a tenth wait over {ttft['p90'] / 1000:,.0f} s. At their peak, the running "
            f"requests alone would take {size_label(about['peak_running_bytes'])}. "
            "Give more --memory, or see with --agents what this much can serve."
        )
    elif ttft["p99"] > _TAIL_MS:
        cautions.append(
            f"The load is more than {size} serves promptly: with {name}, {queue['mean']:.1f} "
            f"requests queue on average, and one in a hundred waits {ttft['p99'] / 1000:,.0f} s."
        )
    if (refused := summary["refused_requests"][name]) > summary["measured_requests"][name] / 10:
        stoppers.append(f"{refused:,} requests are too long for {size}. Give more --memory.")
    summary["warnings"] = stoppers + cautions
    summary["recommended_flags"] = None if stoppers else summary["flags"][name]


def _best(summary: Summary, setup: Setup) -> str:
    def merit(name: str) -> tuple[float, float]:
        ours = name.partition("/")[0] == "gdn"
        if not setup.agents:
            return 0, summary["hit_rate"][name] + _TIE * ours
        throughput = summary["prompt_tokens_per_second"][name] * _RATIO_TIE**ours
        return summary.get("agents_that_fit", {name: 0})[name], throughput

    return str(max(summary["flags"], key=merit))
