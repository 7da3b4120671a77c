"""However a request ends, every slot is accounted for and every checkpoint is right."""

import contextlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from sglang_gdn_cache.harness.client import Client, cached, finish
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server, ServerError
from testbed.metrics import require_no_leak
from tests.live import faults

pytestmark = pytest.mark.live

SLOTS = 12
CHUNK = 256
ENDLESS = 5000


class AdministeredServer(Server):
    """SGLang slows down, pauses and updates its weights only for the holder of an admin key."""

    def __init__(self, model, *flags, **options):
        self._key = secrets.token_hex()
        super().__init__(model, *flags, "--admin-api-key", self._key, **options)

    def post(self, route, body=None):
        headers = {"Authorization": f"Bearer {self._key}"}
        response = requests.post(self.url + route, json=body, headers=headers, timeout=600)
        response.raise_for_status()
        return response


def small_server(model, **options):
    flags = [
        *("--enable-metrics", "--enable-priority-scheduling", "--default-priority-value", 0),
        *("--max-mamba-cache-size", SLOTS, "--max-running-requests", SLOTS),
        *("--chunked-prefill-size", CHUNK),
    ]
    return AdministeredServer(model, "--enable-gdn-cache", *flags, **options)


@pytest.fixture(scope="module")
def server(model):
    with small_server(model) as started:
        yield started


@pytest.fixture
def client(server, request):
    server.post("/abort_request", {"abort_all": True})
    server.flush()
    return Client(server, seed=request.node.name)


def audit(client, reference, *sequences):
    """Judge every reply so far, and a hit on each checkpoint along each of the sequences."""
    require_no_leak(client.server, SLOTS)
    depths = []
    for tokens in sequences:
        depth = len(tokens) + 1
        # Each probe leaves the path just short of the last hit, and so finds the one before.
        while depth:
            other = (tokens[depth - 1 : depth] or [0])[0] ^ 1
            depth = cached(client.ask([*tokens[: depth - 1], other]))
            depths.append(depth)
    assert client.worst_error(reference) <= TOLERANCE
    require_no_leak(client.server, SLOTS)
    return depths


def continuation(client, prompt, count):
    """The prompt and its greedy reply, learnt under a salt that nothing else uses."""
    return prompt + client.ask(prompt, count, cache_salt="rehearsal")["output_ids"]


def steps_begun(server):
    return server.log.read_text().count("Scheduler.run_batch sleep")


@contextlib.contextmanager
def slowed(server, seconds):
    server.post("/slow_down", {"forward_sleep_time": seconds})
    try:
        yield
    finally:
        server.post("/slow_down", {"forward_sleep_time": None})


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def start(client, prompts, max_new_tokens, **options):
    """Streams that have all had their first token."""
    options = {"sampling": {"stream_interval": 50}} | options
    streams = [client.stream(prompt, max_new_tokens, **options) for prompt in prompts]
    with ThreadPoolExecutor(len(streams)) as pool:
        assert not any(map(finish, pool.map(next, streams)))
    return streams


def last(stream):
    return list(stream)[-1]


# The prefill has three chunks. With the overlap scheduler, an abort is read after a step's saves
# are reserved and before they are published.
@pytest.mark.parametrize("step", range(1, 7))
def test_an_abort_after_any_step_leaves_only_right_checkpoints(client, server, reference, step):
    prompt = client.tokens(2 * CHUNK + 200)
    tokens = continuation(client, prompt, 20)
    # Not reused: SGLang aborts a stream's id once more, two seconds after its end.
    rid = f"aborted at {step}"
    with slowed(server, 0.15), ThreadPoolExecutor(1) as pool:
        before = steps_begun(server)
        reply = pool.submit(last, client.stream(prompt, ENDLESS, rid=rid))
        wait_until(lambda: steps_begun(server) >= before + step)
        server.post("/abort_request", {"rid": rid})
        assert finish(reply.result()) == "abort"
    audit(client, reference, tokens)


def test_an_abort_in_the_queue_holds_no_slot(client, server, reference):
    tokens = continuation(client, client.tokens(200), 4)
    client.ask(tokens[:-4], 4)
    running = start(client, [client.tokens(9) for _ in range(SLOTS)], ENDLESS, logprobs=False)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(last, client.stream([*tokens, 1], 4, rid="queued"))
        loads = f"{server.url}/v1/loads"
        wait_until(lambda: requests.get(loads, timeout=60).json()["loads"][0]["num_waiting_reqs"])
        server.post("/abort_request", {"rid": "queued"})
        assert finish(reply.result()) == "abort"
        assert not reply.result().get("output_ids")
    server.post("/abort_request", {"abort_all": True})
    assert {finish(last(stream)) for stream in running} == {"abort"}
    audit(client, reference, tokens)


def test_a_client_may_hang_up(client, reference):
    prompt = client.tokens(300)
    stream = client.stream(prompt, ENDLESS, logprobs=False)
    seen = [next(stream) for _ in range(5)][-1]["output_ids"]
    stream.close()
    require_no_leak(client.server, SLOTS)
    tokens = continuation(client, prompt, len(seen) + 100)
    assert max(audit(client, reference, tokens)) > 0


@pytest.mark.parametrize("flush", [False, True], ids=["cache kept", "cache flushed"])
def test_retracted_requests_resume_rightly(client, server, reference, flush):
    prompts = [client.tokens(length) for length in (64, 300)]
    streams = start(client, prompts, 120)
    server.post("/pause_generation", {"mode": "retract"})
    try:
        if flush:
            server.post("/flush_cache")  # With a timeout it would wait for the queue to empty.
    finally:
        server.post("/continue_generation", {})
    replies = [last(stream) for stream in streams]
    assert [reply["meta_info"]["num_retractions"] for reply in replies] == [1, 1]
    audit(client, reference, *(p + r["output_ids"] for p, r in zip(prompts, replies, strict=True)))


def test_an_urgent_request_preempts_when_every_slot_is_live(client, reference):
    prompts = [client.tokens(70) for _ in range(SLOTS)]
    streams = start(client, prompts, 120)
    client.ask(prompts[0] + client.tokens(5), 4, priority=100)
    replies = [last(stream) for stream in streams]
    preempted = [
        prompt + reply["output_ids"]
        for prompt, reply in zip(prompts, replies, strict=True)
        if reply["meta_info"]["num_retractions"]
    ]
    assert preempted
    audit(client, reference, *preempted)


def test_requests_beyond_the_pool_wait_their_turn(client, reference):
    shared = client.tokens(200)
    replies = client.ask_together([shared + client.tokens(9) for _ in range(3 * SLOTS)], 12)
    assert {finish(reply) for reply in replies} == {"length"}
    audit(client, reference, shared)


def test_the_last_slot_serves_the_request_that_hits_it(client, server, reference):
    running = start(client, [client.tokens(9) for _ in range(SLOTS - 1)], ENDLESS, logprobs=False)
    tokens = client.tokens(100)
    for turn in range(3):
        reply = client.ask(tokens, 4)
        assert cached(reply) >= (len(tokens) - 6 if turn else 0)
        tokens = tokens + reply["output_ids"] + client.tokens(5)
    server.post("/abort_request", {"abort_all": True})
    assert {finish(last(stream)) for stream in running} == {"abort"}
    audit(client, reference, tokens)


def test_a_flush_forgets_every_checkpoint(client, server, reference):
    prompt = client.tokens(300)
    tokens = prompt + client.ask(prompt, 4)["output_ids"]
    assert cached(client.ask(prompt)) > 0
    server.flush()
    assert audit(client, reference, tokens) == [0]


def test_a_flush_that_is_refused_disturbs_no_request(client, server, reference):
    prompt = client.tokens(300)
    (stream,) = start(client, [prompt], 100)
    with pytest.raises(requests.HTTPError, match="400"):
        server.post("/flush_cache")
    assert max(audit(client, reference, prompt + last(stream)["output_ids"])) >= 399


@pytest.fixture
def update(server, model, changed):
    """Loads the other weights until the test ends."""
    route = "/update_weights_from_disk"
    yield lambda flush: server.post(route, {"model_path": str(changed[1]), "flush_cache": flush})
    server.post("/continue_generation", {})
    server.post(route, {"model_path": str(model), "abort_all_requests": True})


@pytest.mark.parametrize("flush", [True, False], ids=["flushed", "not flushed"])
def test_no_checkpoint_outlives_its_weights(client, server, reference, changed, update, flush):
    prompt = client.tokens(300)
    server.generate(prompt, 4)
    update(flush)
    reply = client.ask(prompt, 4)
    assert reference.difference(prompt, reply) > TOLERANCE
    assert max(audit(client, changed[0], prompt + reply["output_ids"])) > 0
    assert cached(reply) == 0


def test_a_retracted_rollout_resumes_under_the_new_weights_alone(client, server, changed, update):
    prompt = client.tokens(300)
    (stream,) = start(Client(server), [prompt], 100)
    server.post("/pause_generation", {"mode": "retract"})
    update(flush=False)
    server.post("/continue_generation", {})
    reply = last(stream)
    assert reply["meta_info"]["num_retractions"] == 1
    # Only the last tokens are certain to come after the update.
    tokens = prompt + reply["output_ids"]
    ending = {"output_token_logprobs": reply["meta_info"]["output_token_logprobs"][-4:]}
    client.answers.append((tokens[:-4], {"output_ids": tokens[-4:], "meta_info": ending}))
    assert max(audit(client, changed[0], tokens)) >= 399


def test_a_rollout_that_spans_an_update_leaves_nothing_to_hit(client, server, changed, update):
    prompt = client.tokens(300)
    (stream,) = start(Client(server), [prompt], 100)
    server.post("/pause_generation", {"mode": "in_place"})
    update(flush=False)
    server.post("/continue_generation", {})
    beside = client.ask(prompt, 4)
    depths = audit(client, changed[0], prompt + last(stream)["output_ids"])
    assert cached(beside) == 0 < max(depths) < 310


def test_parallel_samples_each_go_their_own_way(client, server, reference):
    prompt = client.tokens(300)
    sampling = {"n": 3, "temperature": 1.0, "max_new_tokens": 8, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    replies = server.post("/generate", body).json()
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 3
    assert min(map(cached, replies)) >= 256
    client.answers += [(prompt, reply) for reply in replies]
    assert max(audit(client, reference, *(prompt + r["output_ids"] for r in replies))) >= 307


@pytest.mark.parametrize("new_tokens", [0, 1])
@pytest.mark.parametrize("length", [1, 200, CHUNK, CHUNK + 1])
def test_the_shortest_replies_leave_the_prompts_state(client, reference, length, new_tokens):
    prompt = client.tokens(length)
    tokens = continuation(client, prompt, 3)
    reply = client.server.generate(prompt, new_tokens, logprobs=False)
    assert reply["output_ids"] == tokens[length : length + new_tokens]
    assert max(audit(client, reference, tokens)) >= length


@pytest.mark.parametrize("position", [0, 1, 5])
@pytest.mark.parametrize("kind", ["token", "string"])
def test_a_stop_that_is_learnt_one_step_late_leaves_a_right_state(
    client, reference, kind, position
):
    prompt = client.tokens(200)
    rehearsal = client.ask(prompt, 12, cache_salt="rehearsal")
    output = rehearsal["output_ids"]
    stops = {
        "token": {"stop_token_ids": [output[position]]},
        "string": {"stop": [rehearsal["text"][position]]},
    }
    reply = client.ask(prompt, 12, sampling=stops[kind])
    assert finish(reply) == "stop"
    end = len(prompt) + len(reply["output_ids"])
    assert max(audit(client, reference, prompt + output)) in (end - 1, end)


def test_no_checkpoint_crosses_a_salt(client, reference):
    prompt = client.tokens(300)
    hits = [cached(client.ask(prompt, cache_salt=salt)) for salt in ("a", "b", None, "a", "b")]
    assert hits[:3] == [0, 0, 0]
    assert min(hits[3:]) >= 256
    audit(client, reference, prompt)


@pytest.mark.slow
def test_planted_faults_fail_the_audit(model, reference, tmp_path):
    switch, env = faults.switch_in(tmp_path)
    # SGLang's own check would stop the server before the audit saw the leak.
    env["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE"] = "0"
    with small_server(model, env=env) as server:

        def abort_with(fault):
            switch.write_text(fault)
            server.flush()
            time.sleep(2.5)  # SGLang aborts the id of the run before once more.
            client = Client(server, seed=fault)
            test_an_abort_after_any_step_leaves_only_right_checkpoints(client, server, reference, 5)

        for fault in "one layer left out", "snapshot one token short":
            with pytest.raises(AssertionError, match=faults.WRONG_ANSWER):
                abort_with(fault)
        abort_with("")
        with pytest.raises(ServerError, match=f"An idle server with {SLOTS} slots has"):
            abort_with("slot leaked")
