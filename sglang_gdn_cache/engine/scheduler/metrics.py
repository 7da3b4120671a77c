"""The `sglang:gdn_cache_*` Prometheus metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip, Tier
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX as PREFIX
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.slots import Role
from sglang_gdn_cache.engine.scheduler.usage import Usage

# By field of `Stats`: the help text, and the label that splits it with that label's values.
_COUNTERS: dict[str, tuple[str, str | None, Iterable[str]]] = {
    "requests": ("Requests admitted, by the reason that their reply gives.", "reason", Reason),
    "prompt_tokens": ("Prompt tokens of those requests.", None, ()),
    "tokens_lost": ("Prompt tokens seen before but computed again.", "reason", Reason),
    "tokens_restored": ("Prompt tokens that a checkpoint spared.", None, ()),
    "saves": ("Checkpoints published, by their place in the request.", "place", Place),
    "skips": ("Saves that were wanted but not made.", "cause", Skip),
    "restores": ("States copied into a live slot.", None, ()),
    "tier_restores": ("Requests that started from a checkpoint, by where it was.", "tier", Tier),
    "evictions": ("Checkpoints evicted from the device, to the host or for good.", None, ()),
    "tier_evictions": ("Checkpoints lost, by where they were.", "tier", (Tier.DEVICE, Tier.HOST)),
    "held_back_seconds": ("The time for which requests have been held back.", None, ()),
    "held_back_tokens": ("Prompt tokens of the requests that have been held back.", None, ()),
}
# The client files a counter under its name without `_total`, where it would merge with the gauge.
_HELD_BACK = {
    "held_back": ("held_back_total", "Requests that have been held back. It only grows."),
    "held_back_now": ("held_back", "Requests that are held back now."),
    "longest_hold": ("longest_hold_seconds", "The longest wait so far among those held back now."),
}


class Metrics:
    """One cache's series. Each exists from the start, so that `rate()` sees its first step."""

    def __init__(self, labels: Mapping[str, Any], registry: Any = None) -> None:
        # The client picks its multiprocess mode on import, by a variable that SGLang sets late.
        from prometheus_client import REGISTRY, Counter, Gauge

        registry = registry or REGISTRY
        self._totals: dict[tuple[str, str | None], Any] = {}
        for field, (text, label, values) in _COUNTERS.items():
            names = [*labels, label] if label else [*labels]
            counter = Counter(f"{PREFIX}{field}_total", text, names, registry=registry)
            if label is None:
                self._totals[field, None] = counter.labels(*labels.values())
            for value in values:
                self._totals[field, value] = counter.labels(*labels.values(), value)
        self._reported = dict.fromkeys(self._totals, 0)
        gauge = Gauge(
            f"{PREFIX}slots",
            "State slots by role. A free one is one that could be taken now.",
            [*labels, "role"],
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        self._slots: dict[str, Any] = {role: gauge.labels(*labels.values(), role) for role in Role}
        self._reported_slots: dict[str, int] = {}
        self._label_values = tuple(labels.values())
        self._bytes = Gauge(
            f"{PREFIX}bytes",
            "Device memory of each pool, by what holds it.",
            [*labels, "pool", "use"],
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        self._reported_bytes: dict[tuple[str, str], int] = {}
        self._gauges = {
            field: Gauge(
                PREFIX + name, text, [*labels], registry=registry, multiprocess_mode="mostrecent"
            ).labels(*labels.values())
            for field, (name, text) in _HELD_BACK.items()
        }
        self._reported_gauges: dict[str, int] = {}

    def update(self, stats: Stats, usage: Usage) -> None:
        """Write what has changed since the last call."""
        for key, reported in self._reported.items():
            field, value = key
            total = getattr(stats, field) if value is None else getattr(stats, field).get(value, 0)
            if total != reported:
                self._totals[key].inc(total - reported)
                self._reported[key] = total
        for field, gauge in self._gauges.items():
            if (count := getattr(stats, field)) != self._reported_gauges.get(field):
                gauge.set(count)
                self._reported_gauges[field] = count
        for role, gauge in self._slots.items():
            count = usage.slots.get(role, 0)
            if count != self._reported_slots.get(role):
                gauge.set(count)
                self._reported_slots[role] = count
        for part, size in usage.bytes.items() - self._reported_bytes.items():
            self._bytes.labels(*self._label_values, *part).set(size)
        self._reported_bytes = usage.bytes


def metrics_for(ctx: Any) -> Metrics | None:
    """The metrics of the cache that `ctx` builds, or None on a rank that reports none.

    One rank speaks for all the ranks and stages that serve the same requests.
    """
    from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

    parallel, observability = get_parallel(), get_observability()
    speaks = parallel.attn_tp_rank == parallel.attn_cp_rank == parallel.pp_rank == 0
    if not ctx.params.enable_metrics or not (
        speaks or observability.enable_metrics_for_all_schedulers
    ):
        return None
    labels = {
        "model_name": get_serving().served_model_name,
        "tp_rank": parallel.tp_rank,
        "pp_rank": parallel.pp_rank,
    }
    if parallel.dp_rank is not None:
        labels["dp_rank"] = parallel.dp_rank
    return Metrics(labels | (observability.extra_metric_labels or {}))
