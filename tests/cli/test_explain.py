import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sglang_gdn_cache.cli import main


@pytest.fixture
def explain(capsys):
    """Runs the command against a server that answers with `page`."""

    def run(page, *options, status=200):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status if self.path == "/metrics" else 500)
                self.end_headers()
                self.wfile.write(page.encode())

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            thread = threading.Thread(target=server.handle_request)
            thread.start()
            code = main(["explain", f"127.0.0.1:{server.server_port}/v1", *options])
            thread.join()
        out, err = capsys.readouterr()
        assert code == bool(err)
        return err or out

    return run


def series(name, value, tp_rank=0, **labels):
    pairs = ",".join(f'{k}="{v}"' for k, v in (labels | {"tp_rank": tp_rank}).items())
    return f"sglang:gdn_cache_{name}{{{pairs}}} {value}\n"


def traffic(lost, **rank):
    page = series("prompt_tokens_total", 10000, **rank)
    page += series("tokens_restored_total", 2500, **rank)
    for reason, tokens in lost.items():
        page += series("tokens_lost_total", tokens, reason=reason, **rank)
        page += series("requests_total", 10, reason=reason, **rank)
    return page


def test_it_names_the_losses_that_matter_largest_first(explain):
    text = explain(traffic({"evicted": 50, "not_checkpointed": 950, "varies_early": 6000}))
    head, first, cure, second, _ = text.splitlines()
    assert head == (
        "30 requests, 10,000 prompt tokens: 25.0% cached, 70.0% seen before but computed again, "
        "5.0% new."
    )
    assert first.startswith("60.0% varies_early")
    assert "parted_at" in cure
    assert second.startswith("9.5% not_checkpointed")


@pytest.mark.parametrize(
    ("free", "said", "unsaid"),
    [
        ({"states": 0, "kv": 900}, "raise --max-mamba-cache-size", "lower"),
        ({"states": 900, "kv": 0}, "lower --max-mamba-cache-size", "raise"),
        ({"states": 0, "kv": 0}, "--mem-fraction-static", "mamba"),
        ({"shared": 0}, "--mem-fraction-static", "mamba"),
    ],
)
def test_the_cure_for_evictions_fits_the_pool_that_is_full(explain, free, said, unsaid):
    page = traffic({"evicted": 5000})
    for pool, size in free.items():
        page += series("bytes", size, pool=pool, use="free")
        page += series("bytes", 100, pool=pool, use="kv")
    text = explain(page)
    assert said in text
    assert unsaid not in text


def test_data_parallel_ranks_add_up_and_tensor_parallel_ones_do_not(explain):
    ranks = [{"dp_rank": dp, "tp_rank": tp} for dp in (0, 1) for tp in (0, 1)]
    ranks = [rank | {"pp_rank": stage} for rank in ranks for stage in (0, 1)]
    page = "".join(traffic({"evicted": 500}, **rank) for rank in ranks)
    summary = json.loads(explain(page, "--json"))
    assert (summary["prompt_tokens"], summary["losses"][0]["tokens"]) == (20000, 1000)


@pytest.mark.parametrize(
    ("page", "status", "said"),
    [
        (traffic({"hit": 500}), 200, "No loss is worth a change."),
        (series("prompt_tokens_total", 0), 200, "no requests"),
        ("", 404, "--enable-metrics"),
        ("", 401, "401"),
        ("sglang:num_running_reqs 0\n", 200, "--enable-gdn-cache"),
        ("<html>Some other site</html>\n", 200, "does not serve Prometheus metrics"),
    ],
)
def test_it_says_so_when_there_is_nothing_to_explain(explain, page, status, said):
    assert said in explain(page, status=status)
