import json
import time
from unittest import mock

import pytest

from sglang_gdn_cache.cli import main
from sglang_gdn_cache.cli.explain import figures
from sglang_gdn_cache.core.reporting.reasons import Reason
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.server import Server
from testbed import metrics

pytestmark = pytest.mark.live

NEW = {"kv_matched": 0, "restored": 0, "reason": "new_prompt"}


@pytest.fixture
def client(server, request):
    server.flush()
    return Client(server, request.node.name)


def report(reply):
    return reply["meta_info"]["gdn_cache"]


def by_label(server, name, label):
    return {s.labels[label]: s.value for s in metrics.samples(server, f"sglang:gdn_cache_{name}")}


def pool_size(server):
    return int(sum(by_label(server, "slots", "role").values()))


def test_a_repeated_prompt_is_new_and_then_a_hit(client):
    prompt = client.tokens(500)
    assert report(client.ask(prompt)) == NEW
    again = client.ask(prompt)
    assert report(again)["reason"] == "hit"
    assert 400 < report(again)["restored"] == cached(again) <= report(again)["kv_matched"]


def test_forty_shared_tokens_are_not_reported_as_a_new_prompt(client):
    prompt = client.tokens(900)
    client.ask(prompt)
    reply = client.ask([*prompt[:40], prompt[40] ^ 1, *client.tokens(200)])
    assert report(reply) == {"kv_matched": 40, "restored": 0, "reason": "not_checkpointed"}


def test_a_prefix_that_was_not_checkpointed_hits_the_next_time(client):
    prefix = client.tokens(400)
    reasons = [report(client.ask(prefix + client.tokens(300)))["reason"] for _ in range(3)]
    assert reasons == ["new_prompt", "not_checkpointed", "hit"]


def test_another_salt_learns_nothing(client):
    prompt = client.tokens(300)
    client.ask(prompt, cache_salt="a")
    assert report(client.ask(prompt, cache_salt="b")) == NEW
    assert report(client.ask(prompt)) == NEW
    assert report(client.ask(prompt, cache_salt="a"))["reason"] == "hit"


def test_a_prompt_that_did_not_fit_says_so_to_its_own_salt_alone(server, client):
    prompts = [client.tokens(100) for _ in range(pool_size(server) + 10)]
    evictions = metrics.total(server, "sglang:gdn_cache_evictions_total")
    for prompt in prompts:
        client.ask(prompt)
    assert metrics.total(server, "sglang:gdn_cache_evictions_total") > evictions
    assert all(report(client.ask(prompt, cache_salt="b")) == NEW for prompt in prompts[:5])
    reasons = {report(client.ask(prompt))["reason"] for prompt in prompts}
    assert "evicted" in reasons
    assert reasons <= {"hit", "evicted", "save_skipped"}


def test_a_save_without_a_slot_is_reported_as_skipped(server, client):
    prompts = [client.tokens(100) for _ in range(32)]
    before = by_label(server, "skips_total", "cause")["no_slot"]
    body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 2}}
    server.post("/generate", body)
    assert by_label(server, "skips_total", "cause")["no_slot"] > before
    reasons = {report(client.ask(prompt))["reason"] for prompt in prompts}
    assert "save_skipped" in reasons
    assert reasons <= {"hit", "evicted", "save_skipped"}


def test_every_chunk_of_a_stream_has_the_report(client):
    chunks = list(client.stream(client.tokens(100), 12))
    assert len(chunks) > 1
    assert all(report(chunk) == NEW for chunk in chunks)


@pytest.mark.parametrize("new_tokens", [0, 1, 120])
def test_a_reply_of_any_length_has_the_report(server, client, new_tokens):
    assert report(server.generate(client.tokens(100), new_tokens, logprobs=False)) == NEW


def test_each_reply_of_a_batch_has_its_own_report(server, client):
    known = client.tokens(300)
    client.ask(known)
    body = {"input_ids": [client.tokens(100), known], "sampling_params": {"max_new_tokens": 2}}
    replies = server.post("/generate", body).json()
    assert [report(reply)["reason"] for reply in replies] == ["new_prompt", "hit"]


def test_each_parallel_sample_has_the_report(server, client):
    replies = server.post(
        "/generate",
        {"input_ids": client.tokens(300), "sampling_params": {"max_new_tokens": 2, "n": 3}},
    ).json()
    assert [report(reply)["reason"] for reply in replies] == ["hit"] * 3
    assert all(report(reply)["restored"] == cached(reply) > 0 for reply in replies)


def test_the_chat_route_returns_the_report_on_request(server, client):
    messages = [{"role": "user", "content": "Hello"}]
    body = {"messages": messages, "max_tokens": 1, "return_meta_info": True}
    (choice,) = server.post("/v1/chat/completions", body).json()["choices"]
    assert report(choice) == NEW


def test_the_metrics_add_up_to_the_replies(server, client):
    def read():
        names = ("prompt_tokens", "tokens_restored", "restores", "saves")
        counts = {name: metrics.total(server, f"sglang:gdn_cache_{name}_total") for name in names}
        lost = by_label(server, "tokens_lost_total", "reason")["not_checkpointed"]
        return counts | by_label(server, "requests_total", "reason") | {"lost": lost}

    before = read()
    prompt = client.tokens(600)
    replies = [client.ask(p) for p in (prompt, prompt, [*prompt[:300], prompt[300] ^ 1])]
    metrics.settle(server)
    metrics.require_no_leak(server, pool_size(server))
    grown = {name: count - before[name] for name, count in read().items()}

    assert [grown[reason] for reason in Reason] == [1, 1, 1] + [0] * (len(Reason) - 3)
    assert grown["tokens_restored"] == sum(map(cached, replies))
    assert grown["prompt_tokens"] == 600 + 600 + 301
    assert grown["lost"] == 300
    assert grown["restores"] == 1
    assert grown["saves"] == by_label(server, "slots", "role")["checkpoint"] > 0


def test_a_flush_empties_the_gauges_at_once(server, client):
    client.ask(client.tokens(300))
    metrics.settle(server)
    assert by_label(server, "bytes", "use")["kv"] > 0
    slots = pool_size(server)
    server.flush()
    assert by_label(server, "slots", "role")["free"] == slots == pool_size(server)
    held = by_label(server, "bytes", "use")
    assert held["states"] == held["kv"] == 0


def explain_during(traffic, capsys, *arguments):
    """Runs the command with a window that lasts as long as `traffic` does."""
    clock = mock.Mock(monotonic=time.monotonic, sleep=lambda _: traffic())
    with mock.patch.object(figures, "time", clock):
        assert main(["explain", *arguments, "--window", "1h", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def ask_twice(client):
    prompt = client.tokens(300)
    hits = [cached(client.ask(prompt, 4)) for _ in range(2)]
    metrics.settle(client.server)
    return sum(hits)


def test_a_window_counts_its_own_requests_in_our_metrics_and_in_sglangs(server, client, capsys):
    hit = ask_twice(client)
    summary = explain_during(lambda: ask_twice(client), capsys, server.url)
    assert [summary[name] for name in ("requests", "prompt_tokens", "cached_tokens")] == [
        2,
        600,
        hit,
    ]
    service = summary["service"]
    assert (service["requests"], service["hit_rate"]) == (2, hit / 600)
    assert 0 < service["ttft_p50"] <= service["ttft_p90"]
    assert service["ttft_mean"] > 0 < service["tpot_mean"]


@pytest.mark.slow
def test_a_stock_server_is_a_control(server, client, model, capsys):
    with Server(model, "--enable-metrics") as stock:
        hits = []
        summary = explain_during(
            lambda: hits.extend(map(ask_twice, (client, Client(stock)))),
            *(capsys, server.url, "--control", stock.url),
        )
    assert hits[1] > 0
    assert [summary[side]["hit_rate"] for side in ("service", "control")] == [h / 600 for h in hits]
