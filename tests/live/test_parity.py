"""A hit never changes the answer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_gdn_cache.harness.client import Client, cached, error, finish
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server
from tests.live import faults, released
from tests.live.test_safety import AdministeredServer
from tests.live.test_verify import SNAPSHOTS, kinds, verify

pytestmark = pytest.mark.live

ENDINGS = ["length", "stop"]


def cold_and_warm_errors(server, reference, ending):
    """Play two turns of a chat whose first reply has the given ending."""
    client = Client(server, seed=ending)
    prompt = client.tokens(300)
    server.flush()
    tokens = server.generate(prompt, 12)["output_ids"]
    # The last token that appears for the first time, short of the end.
    stop = list(dict.fromkeys(tokens[:-1]))[-1]
    server.flush()

    sampling = {"stop_token_ids": [stop]} if ending == "stop" else {}
    cold = client.ask(prompt, 12, sampling=sampling)
    history = prompt + cold["output_ids"]
    warm = client.ask(history + client.tokens(20), 12)

    assert (finish(cold), cached(cold)) == (ending, 0)
    assert cached(warm) >= len(history) - 1
    return [error(reference, *answer) for answer in client.answers]


@pytest.mark.parametrize("ending", ENDINGS)
def test_cold_and_warm_requests_give_the_logprobs_of_transformers(server, reference, ending):
    assert max(cold_and_warm_errors(server, reference, ending)) <= TOLERANCE


def test_a_checkpoint_serves_many_requests_unchanged(server, reference):
    server.flush()
    client = Client(server)
    prompt = client.tokens(300)
    history = prompt + client.ask(prompt, 8)["output_ids"]
    for _ in range(2):
        replies = client.ask_together([history + client.tokens(9) for _ in range(4)], 8)
        assert min(map(cached, replies)) >= len(history) - 1
    assert client.worst_error(reference) <= TOLERANCE


def test_a_cold_request_finds_nothing_left_in_its_slot(server, reference):
    server.flush()
    client = Client(server)
    # More requests than slots, down to prompts shorter than the convolution's window.
    for length in 70, 1, 2, 3:
        client.ask_together([client.tokens(length) for _ in range(16)], 3)
    assert client.worst_error(reference) <= TOLERANCE


class TestPlantedFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def planted(cls, tmp_path_factory):
        return faults.switch_in(tmp_path_factory.mktemp("faults"), released.__name__)

    @pytest.fixture
    def switch(self, planted):
        yield planted[0]
        planted[0].write_text("")

    @pytest.fixture(scope="class")
    @classmethod
    def faulty(cls, model, planted):
        # The other spelling of --enable-gdn-cache.
        flags = "--radix-cache-backend", "gdn", "--chunked-prefill-size", 512
        with AdministeredServer(model, *flags, env=planted[1]) as server:
            yield server

    @pytest.mark.parametrize("ending", ENDINGS)
    @pytest.mark.parametrize("fault", ["restore skipped", "one layer left out", ""])
    def test_only_a_spoiled_restore_fails_the_check(self, faulty, switch, reference, fault, ending):
        switch.write_text(fault)
        cold, warm = cold_and_warm_errors(faulty, reference, ending)
        assert cold <= TOLERANCE
        assert warm > 10 * TOLERANCE if fault else warm <= TOLERANCE

    @pytest.mark.parametrize("fault", ["snapshot one token short", ""])
    def test_only_a_misplaced_snapshot_fails_the_check(self, faulty, switch, reference, fault):
        switch.write_text(fault)
        faulty.flush()
        client = Client(faulty)
        prompt = client.tokens(300)
        cold, warm = (error(reference, prompt, client.ask(prompt, 4)) for _ in range(2))
        assert cached(client.answers[1][1]) == 284
        assert cold <= TOLERANCE
        assert warm > 10 * TOLERANCE if fault else warm <= TOLERANCE

    def test_verify_finds_a_misplaced_snapshot_without_the_admin_key(self, faulty, switch):
        switch.write_text("snapshot one token short")
        status, report = verify(faulty)
        assert (status, report["verdict"]) == (1, "wrong")
        assert kinds(report, "wrong") - {"rung"} == SNAPSHOTS  # A rung needs free slots.

    @pytest.mark.parametrize("fault", ["", "release without a flush"])
    def test_no_state_outlives_a_release_of_memory(self, faulty, switch, reference, fault):
        faulty.flush()
        client = Client(faulty)
        prompt = client.tokens(300)
        client.ask(prompt)
        switch.write_text(fault)
        release_and_resume(faulty)
        hits = [cached(client.ask(prompt, 4)) for _ in range(2)]
        assert (hits[0] > 0, hits[1] > 0) == (bool(fault), True)
        assert (client.worst_error(reference) > TOLERANCE) == bool(fault)

    def test_a_rollout_that_is_paused_for_a_release_of_memory_goes_on(self, faulty, reference):
        faulty.flush()
        client = Client(faulty)
        prompt = client.tokens(300)
        stream = client.stream(prompt, 150)
        next(stream)
        faulty.post("/pause_generation", {"mode": "retract"})
        release_and_resume(faulty)
        faulty.post("/continue_generation", {})
        *_, reply = stream
        assert reply["meta_info"]["num_retractions"] == 1
        assert cached(client.ask(prompt + reply["output_ids"] + [1], 4)) >= len(prompt) + 149
        assert client.worst_error(reference) <= TOLERANCE


def release_and_resume(server):
    """As a trainer does it, which brings the weights back first."""
    server.post("/release_memory_occupation", {})
    for tags in ["weights"], ["kv_cache", "cuda_graph"]:
        server.post("/resume_memory_occupation", {"tags": tags})


TRAINER_SCRIPT = """
import argparse, multiprocessing
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.server_args import ServerArgs

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path")
    parser.add_argument("--port", type=int)
    given = vars(parser.parse_known_args()[0])
    args = ServerArgs(**given, device="cpu", dtype="float32", radix_cache_backend="gdn")
    server = multiprocessing.get_context("spawn").Process(target=launch_server, args=(args,))
    server.start()
    server.join()
"""


@pytest.mark.slow
def test_launch_server_serves_in_a_spawned_process(model, reference, tmp_path):
    script = tmp_path / "trainer.py"
    script.write_text(TRAINER_SCRIPT)
    server = Server(model)
    server._command[1:3] = [str(script)]
    with server:
        assert max(cold_and_warm_errors(server, reference, "length")) <= TOLERANCE
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        (choice,) = server.post("/v1/chat/completions", body).json()["choices"]
        assert choice["gdn_cache"]["reason"] == "new_prompt"


@pytest.mark.slow
def test_sglang_serve_takes_the_flag(model, reference):
    server = Server(model, "--enable-gdn-cache")
    launcher = [sys.executable, "-m", "sglang.launch_server"]
    assert server._command[:3] == launcher
    server._command[:3] = [str(Path(sys.executable).with_name("sglang")), "serve"]
    with server:
        assert max(cold_and_warm_errors(server, reference, "length")) <= TOLERANCE


ENGINE_SCRIPT = """
import json, sys
from pathlib import Path
import sglang

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], device="cpu", dtype="float32", enable_gdn_cache=True
    )
    engine.generate(input_ids=list(range(300)), sampling_params={"max_new_tokens": 1})
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    prompt, answers = list(range(300)), []
    for _ in range(2):
        reply = engine.generate(
            input_ids=prompt,
            sampling_params={"temperature": 0, "max_new_tokens": 12},
            return_logprob=True,
        )
        answers.append((prompt, reply))
        prompt = prompt + reply["output_ids"] + [1, 2, 3]
    engine.shutdown()
    Path(sys.argv[2]).write_text(json.dumps(answers))
"""


@pytest.mark.slow
def test_the_python_engine_takes_the_flag_and_releases_its_memory(model, reference, tmp_path):
    script, output = tmp_path / "engine.py", tmp_path / "answers.json"
    script.write_text(ENGINE_SCRIPT)
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, model, output], env=env, check=True, timeout=900)
    answers = json.loads(output.read_text())
    # Stock keeps no state off its grid of 64 tokens.
    assert [cached(reply) for _, reply in answers] in ([0, 311], [0, 312])
    assert max(error(reference, *answer) for answer in answers) <= TOLERANCE
