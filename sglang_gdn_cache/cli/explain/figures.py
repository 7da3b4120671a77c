"""Reads the Prometheus metrics of servers, since their start or over a window."""

import contextlib
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sglang_gdn_cache.cli.remote import RemoteError, fetch
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX

_CUMULATIVE = ("_total", "_sum", "_count", "_bucket")
_NEVER_FALL = ("sglang:prompt_tokens_total", f"{METRIC_PREFIX}prompt_tokens_total")


class Figures:
    """The series of one or more servers, summed over them and over their data-parallel ranks."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self.samples = list(samples)

    @classmethod
    def joined(cls, parts: Iterable["Figures"]) -> "Figures":
        return cls(sample for part in parts for sample in part.samples)

    @property
    def has_cache(self) -> bool:
        return any(sample.name.startswith(METRIC_PREFIX) for sample in self.samples)

    def by(self, name: str, label: str, **having: str) -> defaultdict[str, float]:
        sums = defaultdict[str, float](float)
        for sample in self.samples:
            if sample.name == name and having.items() <= sample.labels.items():
                sums[sample.labels.get(label, "")] += sample.value
        return sums

    def total(self, name: str) -> float:
        return self.by(name, "")[""]

    def most(self, name: str) -> float:
        return max((sample.value for sample in self.samples if sample.name == name), default=0)

    def mean(self, histogram: str) -> float | None:
        count = self.total(f"{histogram}_count")
        return self.total(f"{histogram}_sum") / count if count else None

    def quantile(self, histogram: str, share: float) -> float | None:
        """As Prometheus estimates it, by a straight line through the bucket that it falls in."""
        rank, low, below = share * self.total(f"{histogram}_count"), 0.0, 0.0
        buckets = self.by(f"{histogram}_bucket", "le") if rank else {}
        for high, count in sorted((float(bound), count) for bound, count in buckets.items()):
            if count >= rank:
                return (
                    low
                    if math.isinf(high)
                    else low + (high - low) * (rank - below) / (count - below)
                )
            low, below = high, count
        return None


def read(servers: Sequence[str]) -> dict[str, Figures]:
    """The figures of each server since its start, all read at one time."""
    with ThreadPoolExecutor(len(servers)) as pool:
        return dict(zip(servers, pool.map(_scrape, servers), strict=True))


def watch(before: dict[str, Figures], seconds: float) -> tuple[dict[str, Figures], float]:
    """What the servers add to `before` in a window, and its length. Ctrl-C ends it early."""
    start = time.monotonic()
    if sys.stderr.isatty():
        print(f"Watching for {seconds:g} s. Ctrl-C ends the window early.", file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(seconds)
    elapsed, after = time.monotonic() - start, read(list(before))
    return {url: _growth(url, before[url], after[url]) for url in before}, elapsed


def _growth(server: str, before: Figures, after: Figures) -> Figures:
    """Gauges keep their latest values."""

    def key(sample: Sample) -> object:
        return sample.name, frozenset(sample.labels.items())

    if any(after.total(name) < before.total(name) for name in _NEVER_FALL):
        raise RemoteError(
            f"The counters of {server} fell during the window. It has restarted, or that address "
            "leads to several replicas: name each one."
        )
    old = {key(s): s.value for s in before.samples if s.name.endswith(_CUMULATIVE)}
    return Figures(s._replace(value=s.value - old.get(key(s), 0)) for s in after.samples)


def _scrape(server: str) -> Figures:
    url = f"{server}/metrics"
    try:
        families = list(text_string_to_metric_families(fetch(url, timeout=30).text))
    except ValueError:
        raise RemoteError(f"{url} does not serve Prometheus metrics.") from None
    except RemoteError as error:
        if error.status == 404:
            raise RemoteError(
                f"{url} does not exist. Start the server with --enable-metrics."
            ) from None
        raise
    samples = [s for family in families for s in family.samples if s.name.startswith("sglang:")]
    if not samples:
        raise RemoteError(f"{url} has none of SGLang's metrics. Name a replica, not a router.")
    # With --enable-metrics-for-all-schedulers, each rank and stage repeats the counts.
    speakers: dict[object, tuple[str, str]] = {}
    for sample in samples:
        speakers[_group(sample)] = min(_rank(sample), speakers.get(_group(sample), _rank(sample)))
    return Figures(sample for sample in samples if _rank(sample) == speakers[_group(sample)])


def _group(sample: Sample) -> object:
    return sample.name, sample.labels.get("dp_rank")


def _rank(sample: Sample) -> tuple[str, str]:
    return sample.labels.get("pp_rank", ""), sample.labels.get("tp_rank", "")
