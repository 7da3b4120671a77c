"""The `sglang:gdn_cache_*` Prometheus metrics: the core's `METRICS`, and the use of the pools."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from sglang_gdn_cache.core import METRIC_PREFIX, METRICS, Stats
from sglang_gdn_cache.engine.scheduler.usage import Pools


class Metrics:
    """One cache's series. Each exists from the start, so that `rate()` sees its first step."""

    def __init__(self, labels: Mapping[str, Any], pools: Pools, registry: Any = None) -> None:
        # The client picks its multiprocess mode on import, by a variable that SGLang sets late.
        from prometheus_client import REGISTRY, Counter, Gauge

        def family(name: str, text: str, *more: str, is_gauge: bool = True) -> Any:
            described = METRIC_PREFIX + name, text, [*labels, *more]
            if is_gauge:
                return Gauge(*described, registry=registry, multiprocess_mode="mostrecent")
            return Counter(*described, registry=registry)

        registry, self._pools, own = registry or REGISTRY, pools, labels.values()
        self._counts: dict[tuple[str, str | None], Any] = {}
        """By a field of `Stats` and, if that is split by a label, the label's value."""
        for field, (text, label, values, gauge) in METRICS.items():
            name = gauge or f"{field}_total"
            series = family(name, text, *filter(None, [label]), is_gauge=bool(gauge))
            if label is None:
                self._counts[field, None] = series.labels(*own)
            for value in values:
                self._counts[field, value] = series.labels(*own, value)
        slots = family(
            "slots", "State slots by role. A free one is one that could be taken now.", "role"
        )
        sizes = family("bytes", "Device memory of each pool, by what holds it.", "pool", "use")
        limit = family("max_running", "The most requests that may run at once.")
        limit.labels(*own).set(pools.max_running)
        self._slots = {role: slots.labels(*own, role) for role in pools.empty.slots}
        self._bytes = {part: sizes.labels(*own, *part) for part in pools.empty.bytes}
        self._written: dict[Any, float] = {}
        """The latest value of each series. A write is slow, so only changes are written."""

    def update(self, stats: Stats, held: dict[str, int] | None) -> None:
        """`held` counts the slots in each role but `free`. None means that the pools are empty."""
        written = self._written
        for (field, value), series in self._counts.items():
            now = getattr(stats, field) if value is None else getattr(stats, field).get(value, 0)
            if now != written.get(series):
                if METRICS[field].gauge:
                    series.set(now)
                else:
                    series.inc(now - written.get(series, 0))
                written[series] = now
        usage = self._pools.empty if held is None else self._pools.usage(held)
        gauges = [(self._slots[role], count) for role, count in usage.slots.items()]
        for series, now in gauges + [(self._bytes[part], n) for part, n in usage.bytes.items()]:
            if now != written.get(series):
                series.set(now)
                written[series] = now


def metrics_of_this_rank(pools: Pools) -> Metrics | None:
    """None on a rank that reports none. One speaks for all that serve the same requests."""
    parallel, observability = get_parallel(), get_observability()
    speaks = parallel.attn_tp_rank == parallel.attn_cp_rank == parallel.pp_rank == 0
    if not (speaks or observability.enable_metrics_for_all_schedulers):
        return None
    labels = {
        "model_name": get_serving().served_model_name,
        "tp_rank": parallel.tp_rank,
        "pp_rank": parallel.pp_rank,
    }
    if parallel.dp_rank is not None:
        labels["dp_rank"] = parallel.dp_rank
    return Metrics(labels | (observability.extra_metric_labels or {}), pools)
