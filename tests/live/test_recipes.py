"""The modes that SGLang's cookbook and its users add to a launch, under the soak's traffic."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.cpu.tokenizer import WORD_IDS
from sglang_gdn_cache.harness.client import Client, cached, finish, random_tokens, stream
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server
from testbed import metrics
from testbed.drafts import build_draft
from testbed.soak import SLOTS, Chats, Config, Turn, soak
from tests.live import faults, mode_faults
from tests.live.test_modes import TO_THE_END, converse

pytestmark = [pytest.mark.live, pytest.mark.slow]

RING = "--enable-linear-replayssm-spec"
INTERVAL = 64


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"), "qwen3_5_mtp")


@contextlib.contextmanager
def serving(config, model, folder, **env):
    """The soak's server, and the file that plants a fault in it."""
    switch, faulty = faults.switch_in(folder, mode_faults.__name__)
    with config.server(model, folder, env=faulty | env) as server:
        yield server, switch


def assert_soaks(server, config, reference, replies=100):
    report = soak(server, config, reference, replies)
    print(report)
    assert not report.failures


def follow_replies(server):
    """Go on from replies that end at each depth around a boundary. Returns each depth's hit."""
    client, hits = Client(server), {}
    for length in range(8, 22):
        prompt = client.tokens(2 * INTERVAL - 12)
        history = prompt + client.ask(prompt, length, sampling=TO_THE_END)["output_ids"]
        hits[len(history) - 1] = cached(client.ask(history + client.tokens(9), 3))
    return client, hits


@pytest.mark.parametrize(
    ("algorithm", "overlap", "flags"),
    [
        ("NEXTN", True, (RING,)),
        ("NEXTN", False, (RING,)),
        ("DFLASH", True, ()),
        ("DFLASH", False, (RING,)),
        ("DSPARK", True, ()),
        ("DSPARK", False, ()),
    ],
    ids=lambda value: {True: "overlap", False: "serial", (RING,): "ring", (): "plain"}.get(value),
)
def test_drafts_and_rings_leave_the_states_of_accepted_tokens(
    guessable, tmp_path, algorithm, overlap, flags
):
    flags += ("--speculative-algorithm", algorithm, "--mamba-track-interval", INTERVAL)
    if algorithm != "NEXTN":
        draft = build_draft(tmp_path / "draft", guessable, algorithm)
        flags += ("--speculative-draft-model-path", draft)
    config, reference = Config(1, False, overlap, flags), Reference(guessable)
    with serving(config, guessable, tmp_path) as (server, switch):
        client, hits = follow_replies(server)
        assert client.worst_error(reference) < TOLERANCE
        accepted = [reply["meta_info"].get("spec_accept_length", 1) for _, reply in client.answers]
        assert max(accepted) > 1.1, "no draft was accepted, so nothing was tested"
        boundary = 2 * INTERVAL
        assert all(hit >= boundary for depth, hit in hits.items() if depth >= boundary), hits
        if not overlap:
            assert (max(hits.values()) > boundary) == (RING not in flags), hits
        assert_soaks(server, config, reference)

        lags = algorithm == "NEXTN" and not overlap
        switch.write_text("lagging slot promoted" if lags else "snapshot a token early")
        assert follow_replies(server)[0].worst_error(reference) > TOLERANCE


class Session:
    """A streaming session, and the history that its server should have."""

    def __init__(self, server, seed):
        self.server, self.rng, self.history = server, random.Random(seed), []
        self.client = Client(server)
        opening = {"capacity_of_str_len": 0, "streaming": True}
        self.id = server.post("/open_session", opening).json()

    def say(self, tokens, length, **sampling):
        new = random_tokens(self.rng, tokens)
        reply = self.server.generate(new, length, sampling=sampling, session_params={"id": self.id})
        self.client.answers.append((self.history + new, reply))
        self.history = self.history + new + reply["output_ids"]
        return reply

    def fork(self, back):
        new, fork = random_tokens(self.rng, 20), {"id": self.id, "offset": -back}
        reply = self.server.generate(new, 4, session_params=fork)
        self.client.answers.append((self.history[:-back] + new, reply))

    def abort_a_turn(self):
        new, rid = random_tokens(self.rng, 30), f"{self.id}/{self.rng.random()}."
        options = {"rid": rid, "session_params": {"id": self.id}, "sampling": TO_THE_END}
        chunks = stream(self.server, new, 2000, **options)
        next(chunks)
        self.server.post("/abort_request", {"rid": rid})
        assert finish(list(chunks)[-1]) == "abort"

    def chat(self):
        for turn in range(5):
            stops = self.rng.sample(WORD_IDS, self.rng.choice((1, 100)))
            self.say(
                self.rng.choice((1, 40, 90)), self.rng.choice((1, 8, 30)), stop_token_ids=stops
            )
            if turn == 1:
                self.abort_a_turn()
            if turn == 2:
                self.fork(1)


@pytest.mark.parametrize("page", [1, 64])
def test_streaming_sessions_hit_each_turn_and_hold_no_slot(model, reference, tmp_path, page):
    config = Config(page, False, True, ("--enable-streaming-session",))
    with serving(config, model, tmp_path) as (server, switch):
        first = Session(server, "first")
        first.say(300, 40, **TO_THE_END)
        assert cached(first.say(30, 5, **TO_THE_END)) == 339 // page * page
        server.flush()
        assert cached(first.say(30, 5)) == 0

        # More sessions than slots stay open, and talk while the soak runs.
        sessions = [Session(server, seed) for seed in range(SLOTS + 2)]
        with ThreadPoolExecutor(4) as pool:
            chats = [pool.submit(session.chat) for session in sessions]
            assert_soaks(server, config, reference)
            for chat in chats:
                chat.result()
        metrics.require_no_leak(server, SLOTS)
        turns = [reply for session in sessions for _, reply in session.client.answers]
        assert any(map(cached, turns))
        assert any(reply["meta_info"]["num_retractions"] for reply in turns)
        for session in (first, *sessions):
            assert session.client.worst_error(reference) < TOLERANCE
            server.post("/close_session", {"session_id": session.id})
        server.flush()

        switch.write_text("turn forgotten")
        forgetful = Session(server, "forgetful")
        for _ in range(2):
            forgetful.say(100, 4)
        assert forgetful.client.worst_error(reference) > TOLERANCE


def hits_that_differ(server, seed):
    """Send the soak's chats, then each prompt alone with no hit. Counts hits, and other bits."""
    chats, client = Chats(seed), Client(server)

    def talk(number):
        rng = random.Random(f"{seed}/{number}")
        turn = chats.next(rng)
        reply = client.ask(turn.prompt, rng.choice((1, 4, 70)), cache_salt=f"{seed}{turn.salt}")
        chats.recent.append(Turn(turn.prompt, turn.salt, reply["output_ids"]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(talk, range(40)))
    hits = [(prompt, reply) for prompt, reply in client.answers if cached(reply)]
    different = 0
    for number, (prompt, hit) in enumerate(hits):
        miss = server.generate(
            prompt, min(len(hit["output_ids"]), 4), cache_salt=f"{seed}/{number}"
        )
        assert not cached(miss)
        ours, cold = (reply["meta_info"]["output_top_logprobs"][:4] for reply in (hit, miss))
        different += ours != cold
    print(f"{different} of {len(hits)} hits differ from their miss ({seed})")
    return len(hits), different


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_with_deterministic_inference_a_hit_has_the_bits_of_a_miss(
    model, reference, tmp_path, dtype
):
    config = Config(1, False, True, ("--enable-deterministic-inference", "--dtype", dtype))
    # A retracted request computes its reply again by prefill, with or without a cache.
    with serving(config, model, tmp_path, SGLANG_TEST_RETRACT="0") as (server, switch):
        hits, different = hits_that_differ(server, "sound")
        assert hits >= 15 and not different
        if dtype == "float32":  # The soak judges by `transformers`.
            report = soak(server, config, reference, replies=60)
            print(report)
            assert report.failures == ["no retractions happened"] * (not report.retractions)
        faults = {
            "float32": ("saves off the grid", "replies saved"),
            "bfloat16": ("no shadow rows",),
        }
        for fault in faults[dtype]:
            switch.write_text(fault)
            server.flush()
            assert hits_that_differ(server, fault)[1], fault


def test_flags_that_tune_stocks_cache_change_nothing(model, reference):
    tuning = {
        "--mamba-radix-cache-strategy": "extra_buffer_lazy",
        "--mamba-max-states-per-path": 1,
        "--radix-eviction-policy": "state_cost",
    }
    with Server(model, "--enable-gdn-cache", *sum(tuning.items(), ())) as server:
        converse(client := Client(server))
    assert client.worst_error(reference) < TOLERANCE
    for flag in tuning:
        assert server.log.read_text().count(f"GDN cache, overridden: {flag}.") == 1
