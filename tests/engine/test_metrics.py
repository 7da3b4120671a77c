import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX as PREFIX
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.slots import Role
from sglang_gdn_cache.engine.scheduler import metrics as module
from sglang_gdn_cache.engine.scheduler.metrics import Metrics
from sglang_gdn_cache.engine.scheduler.usage import Usage

ROOT = Path(__file__).parents[2]
LABELS = {"model_name": "m", "tp_rank": "0", "pp_rank": "0"}


class Pools:
    """Ten slots, and KV that takes a byte for each checkpoint."""

    max_running = 5

    def __init__(self):
        self.empty = self.usage(dict.fromkeys(Role, 0))

    def usage(self, held):
        slots = held | {Role.FREE: 10 - sum(held.values())}
        return Usage(slots, {("kv", "kv"): held[Role.CHECKPOINT]})


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def metrics(registry):
    return Metrics(LABELS, Pools(), registry)


@pytest.fixture
def samples(registry, metrics):
    metrics.update(Stats(), None)
    found = [sample for family in registry.collect() for sample in family.samples]
    return [sample for sample in found if not sample.name.endswith("_created")]


def test_counters_follow_the_stats_and_count_nothing_twice(registry, metrics):
    def value(name, **labels):
        return registry.get_sample_value(PREFIX + name, LABELS | labels)

    stats = Stats(restores=2, evictions=3, tokens_restored=500)
    stats.saves[Place.SYSTEM] = 4
    metrics.update(stats, {"live": 1, "reserved": 0, "checkpoint": 0})
    usage = {"live": 0, "reserved": 0, "checkpoint": 8}
    stats.saves[Place.SYSTEM] += 1
    stats.skips[Skip.NO_SLOT] = 6
    stats.requests[Reason.HIT] = 7
    stats.tokens_lost[Reason.EVICTED] = 800
    metrics.update(stats, usage)
    metrics.update(stats, usage)

    assert value("restores_total") == 2
    assert value("evictions_total") == 3
    assert value("tokens_restored_total") == 500
    assert value("saves_total", place="system") == 5
    assert value("skips_total", cause="no_slot") == 6
    assert value("requests_total", reason="hit") == 7
    assert value("requests_total", reason="evicted") == 0
    assert value("tokens_lost_total", reason="evicted") == 800
    assert [value("slots", role=role) for role in Role] == [2, 0, 0, 8]
    assert value("bytes", pool="kv", use="kv") == 8


def test_every_count_in_the_stats_has_a_metric(samples):
    expected = {f"{PREFIX}{field.name}_total" for field in fields(Stats)} | {
        f"{PREFIX}slots",
        f"{PREFIX}bytes",
        f"{PREFIX}max_running",
    }
    expected ^= {f"{PREFIX}held_back_now_total", f"{PREFIX}held_back"}
    expected ^= {f"{PREFIX}longest_hold_total", f"{PREFIX}longest_hold_seconds"}
    assert {sample.name for sample in samples} == expected


@pytest.mark.parametrize(
    ("rank", "all_ranks", "reports"), [(0, False, True), (1, False, False), (1, True, True)]
)
def test_one_rank_reports_for_its_group(monkeypatch, rank, all_ranks, reports):
    context = SimpleNamespace(
        attn_tp_rank=rank,
        attn_cp_rank=0,
        tp_rank=rank,
        pp_rank=0,
        dp_rank=3,
        served_model_name="m",
        enable_metrics_for_all_schedulers=all_ranks,
        extra_metric_labels={"zone": "a"},
    )
    for getter in ("get_parallel", "get_observability", "get_serving"):
        monkeypatch.setattr(module, getter, lambda: context)
    monkeypatch.setattr(module, "Metrics", lambda labels, pools: labels)
    labels = {"model_name": "m", "tp_rank": rank, "pp_rank": 0, "dp_rank": 3, "zone": "a"}
    assert module.metrics_of_this_rank(None) == (labels if reports else None)


def test_the_dashboard_and_the_alerts_name_only_metrics_that_exist(samples):
    """tests/live/test_dashboard.py runs them, where Prometheus is installed."""
    texts = "".join(path.read_text() for path in (ROOT / "grafana").iterdir())
    named = set(re.findall(rf"{PREFIX}\w+\b(?!:)", texts))
    assert named == {sample.name for sample in samples}


def test_the_docs_leave_out_no_metric(samples):
    page = (ROOT / "docs" / "metrics.md").read_text()
    for sample in samples:
        assert f"`{sample.name.removeprefix(PREFIX)}`" in page
        assert all(f"`{sample.labels[key]}`" in page for key in sample.labels.keys() - LABELS)


def test_the_page_on_misses_has_a_section_for_each_reason():
    page = (ROOT / "docs" / "misses.md").read_text()
    assert set(re.findall(r"^## `(\w+)`", page, re.MULTILINE)) == set(Reason)
