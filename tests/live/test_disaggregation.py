"""Prefill and decode apart. These need Mooncake, and Debian's libibverbs1 for it to load."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sglang_gdn_cache.harness.client import Client, cached, finish
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server, ServerError
from testbed import metrics
from testbed.disaggregated import Pair
from testbed.probes import plugin_env
from testbed.soak import SLOTS, Config, soak
from tests.live import stalls

pytestmark = [pytest.mark.live, pytest.mark.slow]

CONFIG = Config(page=1, mixed=False, overlap=True)
SOON = {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "20"}


def judge(pair, config, reference):
    report = soak(pair, config, reference, replies=100)
    print(report)
    # Only a decode server retracts.
    assert set(report.failures) <= {"no retractions happened"}


@pytest.fixture(scope="class")
def pair(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    env = plugin_env(folder, f"{stalls.__name__}:register") | {stalls.FOLDER: str(folder)} | SOON
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    with CONFIG.server(model, folder, kind=Pair, env=env) as started:
        started.stalls = stalls.Stalls(folder)
        yield started


@pytest.fixture
def client(pair, reference, request):
    pair.flush()
    client = Client(pair, request.node.name)
    yield client
    metrics.require_no_leak(pair, SLOTS)
    pair.flush()
    assert client.worst_error(reference) <= TOLERANCE


def ends_unanswered(sent):
    try:
        return finish(sent.result(60)) == "abort"
    except ServerError:
        return True


def slots(pair, role):
    samples = metrics.samples(pair, "sglang:gdn_cache_slots")
    return next(sample.value for sample in samples if sample.labels["role"] == role)


def churn(pair, client):
    """Reuse every slot that is free or evictable, with requests that need no transfer."""
    for _ in range(SLOTS):
        Server.generate(pair, client.tokens(150), 1)


class TestAPair:
    def test_the_soak_finds_nothing_wrong(self, pair, reference):
        judge(pair, CONFIG, reference)

    def test_a_next_turn_hits_at_the_end_of_the_last_prompt(self, pair, client):
        prompt = client.tokens(600)
        first = client.ask(prompt, 8)
        second = client.ask(prompt + first["output_ids"] + client.tokens(30), 8)
        assert (cached(first), cached(second)) == (0, 600)
        assert second["meta_info"]["gdn_cache"]["restored"] == 600
        assert "GDN cache:" not in pair.decode.log.read_text()

    @pytest.mark.parametrize("promoted", [False, True], ids=["live", "promoted"])
    def test_a_state_outlasts_all_evictions_until_it_is_sent(self, pair, client, promoted):
        prompt = client.tokens(200)
        hints = {"custom_params": {"gdn_checkpoints": [200]}} if promoted else {}
        with ThreadPoolExecutor(1) as pool:
            with pair.stalls.at("transfer") as reached:
                sent = pool.submit(client.ask, prompt, 8, sampling=hints)
                reached()
                churn(pair, client)
            sent.result()

    def test_a_slot_released_before_its_transfer_gives_a_wrong_answer(self, pair, reference):
        client = Client(pair, "planted")
        with ThreadPoolExecutor(1) as pool:
            with pair.stalls.fault("released early"), pair.stalls.at("transfer") as reached:
                sent = pool.submit(client.ask, client.tokens(200), 8)
                reached()
                for _ in range(4):
                    churn(pair, client)
            sent.result()
        assert client.worst_error(reference) > 10 * TOLERANCE

    def test_an_abort_before_the_decode_server_has_the_request(self, pair, client):
        prompt = client.tokens(600)
        sent = pair.prefill(prompt, 8, rid="alone.", **pair.room())
        time.sleep(0.5)
        pair.post("/abort_request", {"rid": "alone."})
        assert ends_unanswered(sent)
        assert cached(client.ask(prompt, 8)) == 0

    @pytest.mark.parametrize("stage", ["chunk", "last chunk", "transfer"])
    @pytest.mark.parametrize("side", ["prefill", "decode"])
    def test_an_abort_at_each_stage(self, pair, client, stage, side):
        prompt, rid = client.tokens(1100), f"{stage} {side}."
        server = pair if side == "prefill" else pair.decode
        with ThreadPoolExecutor(1) as pool:
            with pair.stalls.at(stage) as reached:
                sent = pool.submit(pair.generate, prompt, 400, rid=rid)
                reached()
                Server.post(server, "/abort_request", {"rid": rid})
                time.sleep(0.5)
            assert ends_unanswered(sent)
        client.ask(prompt, 8)
        assert cached(client.ask(prompt + client.tokens(20), 8)) == 1100

    def test_the_decode_server_dies_during_transfers(self, pair, client):
        prompts, halves = [client.tokens(200 + number) for number in range(4)], []
        with ThreadPoolExecutor(len(prompts)) as pool:
            with pair.stalls.at("transfer") as reached:
                for prompt in prompts:
                    halves.append(pair.prefill(prompt, 8, **(room := pair.room())))
                    pool.submit(pair.decode.generate, prompt, 8, **room)
                reached()
                time.sleep(2)
                assert slots(pair, "live") == len(prompts)
                pair.decode.stop()
            assert all(map(ends_unanswered, halves))
        metrics.require_no_leak(pair, SLOTS)
        pair.start_decode()
        assert [cached(client.ask(prompt, 8)) for prompt in prompts] == [184, 185, 186, 187]


@pytest.mark.parametrize(
    ("config", "flags", "env"),
    [
        pytest.param(
            Config(page=64, mixed=False, overlap=False),
            ("--optimistic-prefill-attempts", 2),
            {"SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB": "0.3"},
            id="optimistic",
        ),
        pytest.param(
            Config(page=16, mixed=False, overlap=False),
            ("--pp-size", 2),
            {"SGLANG_ENABLE_PP_PD_PREFILL_EARLY_SEND": "1"},
            id="pipeline",
        ),
    ],
)
def test_other_prefill_servers_beside_a_stock_decode_server(
    model, reference, tmp_path, config, flags, env
):
    def kind(*args, **options):
        return Pair(*args, decode_flags=(), **options)

    with config.server(model, tmp_path, *flags, kind=kind, env=env | SOON) as pair:
        judge(pair, config, reference)
