import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sglang_gdn_cache.cli import main


@pytest.fixture
def serve():
    """Starts a server that answers with each of `pages` in turn, and returns its address."""

    def start(*pages, status=200):
        left = list(pages)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status if self.path == "/metrics" else 500)
                self.end_headers()
                self.wfile.write(left.pop(0).encode())

            def log_message(self, *_):
                pass

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def command(capsys):
    def run(*arguments):
        code = main(["explain", *arguments])
        out, err = capsys.readouterr()
        assert code == bool(err)
        return err or out

    return run


@pytest.fixture
def explain(serve, command):
    """Runs the command against one server that answers with `page`."""
    return lambda page, *options, status=200: command(f"{serve(page, status=status)}/v1", *options)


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
    assert "parted_at" in cure and "cache_salt" in cure
    assert second.startswith("9.5% not_checkpointed")


@pytest.mark.parametrize(
    ("device", "host", "said"),
    [
        ({"states": 0, "kv": 200}, {}, "--max-mamba-cache-size 80 --max-running-requests 30,"),
        ({"states": 300, "kv": 0}, {}, "--max-mamba-cache-size 25 --max-running-requests 24,"),
        ({"states": 0, "kv": 0}, {}, "Raise --mem-fraction-static"),
        ({"shared": 0}, {}, "must replace --enable-unified-memory"),
        ({"states": 0, "kv": 200}, {"states": 0, "kv": 0}, "or else --hicache-ratio"),
        ({"states": 0, "kv": 0}, {"states": 0, "kv": 100}, "--max-mamba-cache-size 50 "),
        ({"shared": 0}, {"states": 0, "kv": 100}, "lower --gdn-cache-host-kv-ratio"),
        ({"shared": 0}, {"states": 100, "kv": 0}, "raise --gdn-cache-host-kv-ratio"),
    ],
)
def test_the_cure_for_evictions_fits_the_last_tiers_full_pool(explain, device, host, said):
    page = traffic({"evicted": 5000}) + series("slots", 40, role="live") + series("max_running", 30)
    for pool, size in device.items():
        page += series("bytes", size, pool=pool, use="free")
        page += series("bytes", 100, pool=pool, use="kv")
    for pool, size in host.items():
        name = "sglang:hicache_host_" + {"states": "mamba_{}_states", "kv": "{}_tokens"}[pool]
        page += f"{name.format('used')} 100\n{name.format('total')} {100 + size}\n"
    text = explain(page)
    assert said in text and "Add --enable-unified-memory" not in text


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


def test_it_shows_what_separate_keys_cost(explain):
    _, loss, cure = explain(traffic({"other_key": 7000})).splitlines()
    assert loss.startswith("70.0% other_key")
    assert "--gdn-cache-keys shared" in cure and "cache_salt" in cure


def holds(requests, tokens, seconds, now, longest):
    names = "held_back_total held_back_tokens_total held_back_seconds_total held_back"
    values = zip(names.split(), (requests, tokens, seconds, now), strict=True)
    return "".join(series(*each) for each in values) + series("longest_hold_seconds", longest)


def test_it_shows_who_was_held_back_and_for_how_long(serve, command, explain):
    assert "Held" not in explain(traffic({}) + holds(0, 0, 0, 0, 0))
    replicas = serve(holds(3, 150_000, 30.5, 1, 4.5)), serve(holds(1, 10_000, 1.5, 2, 12.5))
    text = command(*replicas)
    assert "4 requests, on average of 40,000 prompt tokens and for 8.0 s." in text
    assert "Held now: 3, the oldest for 12.5 s." in text
    assert "GDN cache held" in text


def test_adjusted_fields_have_no_rank_and_get_one_line_once_there_are_any(explain):
    def page(count):
        return traffic({}) + f'sglang:gdn_cache_adjusted_fields_total{{field="ttl"}} {count}\n'

    assert "adjusted" not in explain(page(0))
    head, _, adjusted = explain(page(7)).splitlines()
    assert "10,000 prompt tokens" in head
    assert adjusted.endswith(": ttl (7).")


def served(requests, cached, fast, prompt=1000):
    """SGLang's own series. `fast` requests start in 0.05 s, and the others in 0.5 s."""
    ttft = "sglang:time_to_first_token_seconds"
    figures = {
        "sglang:num_requests_total": requests,
        "sglang:prompt_tokens_total": prompt * requests,
        'sglang:cached_tokens_total{cache_source="device"}': cached - 10,
        'sglang:cached_tokens_total{cache_source="host"}': 10,
        f'{ttft}_bucket{{le="0.1"}}': fast,
        f'{ttft}_bucket{{le="0.9"}}': requests,
        f'{ttft}_bucket{{le="+Inf"}}': requests,
        f"{ttft}_count": requests,
        f"{ttft}_sum": 0.05 * fast + 0.5 * (requests - fast),
    }
    return "".join(f"{name} {value}\n" for name, value in figures.items())


def canary(serve, prompt=1000):
    """Two replicas and a control with the same past, of which only the replicas then do well."""
    past = served(1000, 10_000, 0)
    before = traffic({"evicted": 5000}) + holds(5, 500, 50, 5, 9) + past
    after = before.replace(" 10000\n", " 110000\n", 1).replace(past, served(1100, 90_000, 100))
    control = serve(past, served(1200, 110_000, 100, prompt))
    return serve(before, after), serve(before, after), "--control", control, "--window", "0.01s"


def test_a_canary_is_judged_by_its_window_alone(serve, command):
    summary = json.loads(command(*canary(serve), "--json"))
    assert (summary["prompt_tokens"], summary["losses"], summary["cautions"]) == (200_000, [], [])
    assert (summary["held_back"]["requests"], summary["held_back"]["now"]) == (0, 10)
    assert [each["requests"] for each in summary["replicas"].values()] == [100, 100]
    names = "requests", "hit_rate", "ttft_mean", "ttft_p50", "ttft_p90"
    ours, control = ([summary[side][name] for name in names] for side in ("service", "control"))
    assert ours == pytest.approx([200, 0.8, 0.05, 0.05, 0.09])
    assert control == pytest.approx([200, 0.5, 0.275, 0.1, 0.74])
    assert command(*canary(serve)).splitlines()[-1] == (
        "Against the control: hit rate +30.0 points, mean time to first token -82%, "
        "its 90th percentile -88%."
    )


def test_it_says_when_the_sides_cannot_be_compared(serve, command):
    assert "traffic is not alike" in command(*canary(serve, prompt=2000))
    text = command(serve(traffic({}) + served(20, 10, 0)), "--control", serve(served(500, 10, 0)))
    assert "Add --window" in text and "only 20 requests" in text
    idle = serve("sglang:num_running_reqs 0\n")
    assert "nothing to compare" in command(serve(traffic({})), "--control", idle)


def test_a_restart_in_the_window_or_a_control_with_the_cache_is_an_error(serve, command):
    restarted = serve(traffic({}), series("prompt_tokens_total", 5))
    assert "restarted" in command(restarted, "--window", "0.01")
    assert "no control" in command(serve(traffic({})), "--control", serve(traffic({})))


def test_a_replica_that_is_named_twice_counts_once(serve, command):
    url = serve(traffic({}))
    assert "10,000 prompt tokens" in command(url, f"http://{url}/metrics")


@pytest.mark.parametrize("window", ["0", "soon", "5d", "9999h"])
def test_a_bad_window_is_a_usage_error(window, capsys):
    with pytest.raises(SystemExit):
        main(["explain", "--window", window])
    assert "such as 90s, 10m or 1h" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rewritten", "queued", "advice"),
    [(3000, 0.1, "Add --gdn-cache-prefill-ahead"), (3000, 0.9, "would not pay"), (500, 0.1, None)],
)
def test_it_says_when_prefill_ahead_would_pay(explain, rewritten, queued, advice):
    page = traffic({}) + series("rewritten_tokens_total", rewritten)
    for name, seconds in ("queue_time", queued), ("time_to_first_token", 1):
        page += f"sglang:{name}_seconds_sum {seconds}\nsglang:{name}_seconds_count 1\n"
    said = explain(page).splitlines()[2:]
    assert len(said) == 2 * bool(advice)
    assert not advice or (said[0].startswith("40% of the computed") and advice in said[1])


@pytest.mark.parametrize(("saved", "advises"), [(900, False), (100, True)])
def test_it_says_what_prefill_ahead_cost_and_saved(explain, saved, advises):
    page = traffic({}) + series("ahead_guesses_total", 7, outcome="computed")
    page += series("ahead_tokens_total", 1000) + series("ahead_tokens_saved_total", saved)
    said = explain(page)
    assert f"computed 1,000 tokens, and next turns have used {saved} so far" in said
    assert ("drop --gdn-cache-prefill-ahead" in said) == advises
