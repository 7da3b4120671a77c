"""KV events, SGLang's router and data-parallel ranks, on live servers."""

import json
import tempfile
from collections import Counter

import pytest

from sglang_gdn_cache.harness.client import Client
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server
from testbed import metrics
from testbed.fleet import Router, chat, replica, two_replicas
from testbed.subscriber import Subscriber, mixed_traffic

pytestmark = [pytest.mark.live, pytest.mark.slow]

FIVE_POINTS = 0.05
HOST = "--enable-hierarchical-cache", "--hicache-ratio", 1.2


@pytest.mark.parametrize(
    ("blocks", "page", "flags"), [("all", 1, ()), ("restorable", 16, HOST)], ids=["all", "host"]
)
def test_a_subscriber_predicts_every_restore(model, reference, blocks, page, flags):
    subscriber, seen = Subscriber(page), Counter()

    def catch_up():
        for _ in range(3):  # The scheduler publishes once its last step has been processed.
            metrics.settle(server)
        subscriber.catch_up(config["replay_endpoint"])

    def ask(prompt, salt):
        catch_up()
        expected = subscriber.restored(prompt, salt)
        reply = client.ask(prompt, 4, cache_salt=salt)
        report = reply["meta_info"]["gdn_cache"]
        assert (report["restored"], report.get("tier")) == expected
        seen.update([report["reason"], report.get("tier")])
        return reply["output_ids"]

    with tempfile.TemporaryDirectory() as folder:
        config = {name: f"ipc://{folder}/{name}" for name in ("endpoint", "replay_endpoint")}
        with Server(
            model,
            *("--enable-gdn-cache", "--gdn-cache-block-events", blocks, "--page-size", page),
            *("--kv-events-config", json.dumps(config | {"publisher": "zmq"})),
            *("--max-mamba-cache-size", 8, "--max-total-tokens", 2048, *flags),
        ) as server:
            client = Client(server)
            mixed_traffic(ask, 45)
            server.flush()
            catch_up()
            assert not subscriber.checkpoints and not subscriber.blocks
            mixed_traffic(ask, 15)
    assert seen["device"] and seen["evicted"] and bool(seen["host"]) == bool(flags), seen
    assert client.worst_error(reference) < TOLERANCE


@pytest.fixture(scope="module")
def alone(model):
    with replica(model, size=2) as server:
        return chat(server).all_turns


def test_chats_through_the_router_hit_as_one_replica_does_and_by_round_robin_do_not(model, alone):
    with two_replicas(model) as replicas:
        with Router(replicas, "--policy", "cache_aware", "--cache-threshold", 0.5) as router:
            assert chat(router).all_turns > alone - FIVE_POINTS
        for each in replicas:
            each.flush()
        with Router(replicas, "--policy", "round_robin") as router:
            assert chat(router).all_turns < alone - FIVE_POINTS


def test_chats_spread_over_two_ranks_and_hit_as_one_replica_does(model, alone):
    with replica(model, "--dp-size", 2, "--enable-metrics") as server:
        assert chat(server).all_turns > alone - FIVE_POINTS
        metrics.settle(server)
        restored = metrics.samples(server, "sglang:gdn_cache_tokens_restored_total")
    fewer, more = sorted(sample.value for sample in restored)
    assert fewer > more / 2


def test_ten_sessions_with_a_key_each_share_a_system_prompt_on_each_rank(model):
    """SGLang's round robin would also compute it once on each."""
    system = {"role": "system", "content": ("Follow the house rules. " * 90)[:2000]}
    with replica(model, "--dp-size", 2, "--enable-metrics", "--gdn-cache-keys", "shared") as server:
        for i in range(10):
            messages = [system, {"role": "user", "content": f"{i}?"}]
            body = {"messages": messages, "max_tokens": 1, "prompt_cache_key": f"session {i}"}
            server.post("/v1/chat/completions", body)
        server.flush()  # A reply leaves before its step's metrics are written.
        restored = metrics.samples(server, "sglang:gdn_cache_tokens_restored_total")
    hits = [sample.value // 2000 for sample in restored]
    assert sum(hits) == 8 and all(hits), hits
