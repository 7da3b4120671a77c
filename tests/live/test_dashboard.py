"""The dashboard's queries and the alert rules, in a real Prometheus that scrapes a live server."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests

from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.server import Server

pytestmark = [
    pytest.mark.live,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH"),
]

GRAFANA = Path(__file__).parents[2] / "grafana"
DASHBOARD = json.loads((GRAFANA / "gdn-cache.json").read_text())
VARIABLES = [v for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/api/v1"

    def get(self, path, **params):
        reply = requests.get(f"{self.url}/{path}", params, timeout=30).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def query(self, expression, **chosen):
        """As Grafana would send it, with each variable at "All" unless it is `chosen`."""
        values = {v["name"]: v["allValue"] for v in VARIABLES} | {"__rate_interval": "10m"} | chosen
        expression = re.sub(r"\$(\w+)", lambda match: values[match[1]], expression)
        return self.get("query", query=expression)["result"]

    def wait_for(self, expression):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                if self.query(expression):
                    return
            time.sleep(0.5)
        raise TimeoutError(expression)

    def wait_for_scrapes(self):
        self.wait_for(f"timestamp(up == 1) > {time.time() + 3}")


@pytest.fixture(scope="module")
def live(model):
    flags = "--enable-gdn-cache", "--enable-metrics", "--max-mamba-cache-size", 8
    host = "--enable-hierarchical-cache", "--hicache-ratio", 1.5, "--max-total-tokens", 20000
    with Server(model, *flags, *host) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(live, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    targets = [{"targets": [live.url.removeprefix("http://")]}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(GRAFANA / "alerts.yml")],
        "scrape_configs": [{"job_name": "sglang", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(
        [*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder
    ) as child:
        try:
            yield Prometheus(port)
        finally:
            child.kill()


def alerts(prometheus):
    (group,) = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    return {rule["name"]: rule["alerts"] for rule in group["rules"] if rule["type"] == "alerting"}


@pytest.fixture(scope="module")
def traffic(live, prometheus):
    """Healthy requests, then every kind of miss. Gives the alerts in between, and the replies."""
    client = Client(live)
    prometheus.wait_for_scrapes()
    prompt = client.tokens(500)
    for _ in range(3):
        client.ask(prompt, 2)
        prometheus.wait_for_scrapes()
    calm = alerts(prometheus)
    body = client.tokens(1000)
    for _ in range(5):
        client.ask(client.tokens(5) + body)
    for _ in range(4):
        prefix = client.tokens(1000)
        for _ in range(2):
            client.ask(prefix + client.tokens(200))
    prompts = [client.tokens(300) for _ in range(20)]
    for prompt in prompts + prompts:
        client.ask(prompt)
    prometheus.wait_for_scrapes()
    return calm, [reply for _, reply in client.answers]


def test_the_first_panel_is_the_share_of_tokens_that_the_replies_call_cached(prometheus, traffic):
    _, replies = traffic
    share = sum(map(cached, replies)) / sum(r["meta_info"]["prompt_tokens"] for r in replies)
    (shown,) = prometheus.query(TARGETS[0]["expr"])
    assert float(shown["value"][1]) == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target["expr"][:70])
def test_each_query_has_data_for_its_legend_and_obeys_the_filters(
    prometheus, traffic, live, target
):
    query = target["expr"]
    found = prometheus.query(query, instance=live.url.removeprefix("http://"), tp_rank="0")
    assert found
    # No request was held back, so their mean wait has no value.
    assert "held_back_seconds" in query or all(each["value"][1] != "NaN" for each in found)
    assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) == found[0]["metric"].keys()
    ranks = ["dp_rank", "tp_rank"] if "gdn_cache" in query else []
    for variable in ["instance", "model", *ranks]:
        assert prometheus.query(query, **{variable: "other"}) == []


@pytest.mark.parametrize("variable", VARIABLES, ids=lambda variable: variable["name"])
def test_each_filter_offers_the_servers_value(prometheus, traffic, variable):
    metric, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    values = prometheus.get(f"label/{label}/values", **{"match[]": metric})
    assert len(values) == (0 if label == "dp_rank" else 1)


def test_each_alert_is_calm_on_hits_and_starts_on_its_misses(prometheus, traffic, live):
    calm, _ = traffic
    assert not any(calm.values())
    rules = alerts(prometheus)
    assert rules.pop("GdnCacheHoldsRequestsBack") == []
    for name, started in rules.items():
        assert [alert["state"] for alert in started] == ["pending"], name
        assert re.match(r"127\.0\.0\.1:\d+ loses [\d.]+%", started[0]["annotations"]["summary"])


def test_the_alert_on_holds_fires_once_requests_keep_waiting(tmp_path):
    series = 'sglang:gdn_cache_longest_hold_seconds{instance="a", model_name="m"}'
    firing = 'count(ALERTS{alertname="GdnCacheHoldsRequestsBack", alertstate="firing"})'
    checks = [
        {"expr": firing, "eval_time": at, "exp_samples": [{"labels": "{}", "value": 1}] * fires}
        for at, fires in (("9m", False), ("17m", True))
    ]
    inputs = [{"series": series, "values": "20x9 90 0 120 0 45 0 0 0"}]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    file = tmp_path / "test.yml"
    file.write_text(json.dumps({"rule_files": [str(GRAFANA / "alerts.yml")], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)
