"""The fork route: a copy of SGLang with patches/ applied."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server, ServerError
from testbed.fork import SERIES, apply
from testbed.probes import plugin_env
from tests.engine import intrusions
from tests.live.test_parity import ENDINGS, cold_and_warm_errors

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(seams.patched(), reason="the installed SGLang is patched already"),
]

ROOT = Path(__file__).parents[2]
SLOTS = 12


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork")
    apply(SERIES, folder)
    return folder


@pytest.fixture(scope="module")
def env(fork):
    probe = plugin_env(fork / "probe", f"{intrusions.__name__}:register")
    path = os.pathsep.join([str(fork / "python"), probe["PYTHONPATH"], str(ROOT)])
    return {"PYTHONPATH": path, intrusions.FOLDER: str(fork)}


def seen_by(process, server, fork):
    server.flush()
    return json.loads((fork / f"{process}.json").read_text())


class TestWithTheFlag:
    @pytest.fixture(scope="class")
    @classmethod
    def patched(cls, model, env):
        flags = ("--enable-gdn-cache", "--gdn-cache-eviction", "greedy-dual")
        with Server(model, *flags, "--max-mamba-cache-size", SLOTS, env=env) as server:
            yield server

    @pytest.fixture
    def client(self, patched, request):
        patched.flush()
        return Client(patched, request.node.name)

    @pytest.mark.parametrize("process", ["scheduler", "http"])
    def test_the_package_wraps_only_what_has_no_extension_point(self, patched, fork, process):
        seen = seen_by(process, patched, fork)
        assert Path(seen["sglang"]).is_relative_to(fork)
        assert seen["intrusions"] == sorted(
            s.target for s in seams.SEAMS if s.hook and not s.points
        )

    def test_our_options_and_our_sizing_apply(self, patched):
        log = patched.log.read_text()
        assert "greedy-dual eviction" in log
        assert f"up to {SLOTS // 2} running requests" in log

    @pytest.mark.parametrize("ending", ENDINGS)
    def test_hits_give_the_logprobs_of_transformers(self, patched, reference, ending):
        assert max(cold_and_warm_errors(patched, reference, ending)) <= TOLERANCE

    def test_evictions_leave_the_answers_unchanged(self, client, reference):
        prompts = [client.tokens(100) for _ in range(2 * SLOTS)]
        client.ask_together(prompts, 2)
        replies = client.ask_together([prompt + client.tokens(5) for prompt in prompts], 2)
        assert min(map(cached, replies)) == 0
        assert client.worst_error(reference) <= TOLERANCE

    def test_a_hint_hits_and_every_chunk_of_the_reply_says_so(self, client, reference):
        prompt = client.tokens(400)
        client.ask(prompt, sampling={"custom_params": {"gdn_checkpoints": [137]}})
        chunks = list(client.stream(prompt[:137] + client.tokens(30), 3))
        assert len(chunks) > 1
        for chunk in chunks:
            report = chunk["meta_info"]["gdn_cache"]
            assert (cached(chunk), report["restored"], report["reason"]) == (137, 137, "hit")
        assert client.worst_error(reference) <= TOLERANCE

    def test_a_bad_hint_gets_a_400(self, client):
        with pytest.raises(ServerError, match=r"400.*gdn_checkpoints\[0\]"):
            client.ask(client.tokens(10), sampling={"custom_params": {"gdn_checkpoints": [11]}})

    def test_cache_control_turns_a_first_reuse_into_a_hit(self, patched):
        messages = anthropic.Anthropic(base_url=patched.url, api_key="none", max_retries=0).messages
        shared = "A passage that many requests have in common. " * 9

        def reused(stream=False, **mark):
            patched.flush()
            for rest, streams in (("x" * 300, stream), ("y" * 300, False)):
                blocks = [{"type": "text", "text": shared, **mark}, {"type": "text", "text": rest}]
                chat = [{"role": "user", "content": blocks}]
                reply = messages.create(model="m", max_tokens=1, messages=chat, stream=streams)
                if streams:
                    list(reply)
            return reply.usage.cache_read_input_tokens or 0

        assert reused() < len(shared)
        for stream in (False, True):
            assert reused(stream, cache_control={"type": "ephemeral"}) >= len(shared)
            assert reused(stream, cache_control={"type": "forever"}) >= len(shared)

    def test_openais_marks_do_so_too_and_the_reply_says_so(self, patched):
        api = openai.OpenAI(base_url=f"{patched.url}/v1", api_key="none", max_retries=0)
        served = api.models.list().data[0].id
        shared = "A passage that many requests have in common. " * 9

        def chat(kind, rest):
            mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}
            blocks = [{"type": kind, "text": shared, **mark}, {"type": kind, "text": rest * 300}]
            return [{"role": "user", "content": blocks}]

        for ask in (
            lambda x: api.chat.completions.create(
                model="m", messages=chat("text", x), max_tokens=1
            ),
            lambda x: api.responses.create(
                model=served, input=chat("input_text", x), max_output_tokens=16
            ),
        ):
            patched.flush()
            ask("x")
            reply = ask("y")
            assert getattr(reply, "choices", [reply])[0].gdn_cache["restored"] >= len(shared)

    def test_a_token_outside_the_vocabulary_gets_a_400_even_in_a_stream(self, patched):
        with pytest.raises(ServerError, match=r"400.*vocabulary"):
            patched.post("/generate", {"input_ids": [1 << 30], "stream": True})


@pytest.mark.slow
def test_without_the_flag_it_serves_exactly_as_stock_does(model, fork, env):
    def play(server):
        client = Client(server)
        prompt = client.tokens(300)
        history = prompt + client.ask(prompt, 12)["output_ids"]
        client.ask(history + client.tokens(20), 12)
        for _ in range(2):
            client.ask(prompt[:200] + client.tokens(50), 4)
        infos = [reply["meta_info"] for _, reply in client.answers]
        return [(i["cached_tokens"], i["output_token_logprobs"], sorted(i)) for i in infos]

    with Server(model) as server:
        stock = play(server)
    with Server(model, env=env) as server:
        assert play(server) == stock
        seen = seen_by("scheduler", server, fork)
    assert any(hit for hit, _, _ in stock)
    assert Path(seen["sglang"]).is_relative_to(fork)
    assert (seen["cache"], seen["intrusions"]) == ("UnifiedRadixCache", [])


@pytest.mark.slow
def test_unified_memory_is_sized_as_on_the_plugin_route(model, reference, env):
    def layout(server):
        return server.log.read_text().partition("GDN cache: ")[2].splitlines()[0]

    flags = ("--enable-gdn-cache", "--enable-unified-memory")
    with Server(model, *flags) as server:
        expected = layout(server)
    with Server(model, *flags, env=env) as server:
        assert layout(server) == expected
        assert max(cold_and_warm_errors(server, reference, "stop")) <= TOLERANCE


@pytest.mark.slow
def test_doctor_sees_the_series_and_each_extension_point(model, env):
    command = [sys.executable, "-m", "sglang_gdn_cache.cli", "doctor", "--json"]
    command += ["--", "--model-path", str(model), "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    details = {f["subject"]: f["detail"] for f in json.loads(done.stdout)["findings"]}
    assert done.returncode == 0, done.stdout
    assert (details["patches/"], details["flags"]) == ("applied", "supported")
    assert {point for seam in seams.SEAMS for point in seam.points} <= details.keys()


@pytest.mark.slow
def test_the_launcher_refuses_part_of_the_series(model, tmp_path):
    apply(SERIES[:2], tmp_path)
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([f"{tmp_path}/python", str(ROOT)])}
    done = subprocess.run(
        [*command, "--enable-gdn-cache"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert re.search(r"(?s)has_extra_slot_state is missing.*Apply all of patches/", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugins", "outcome"), [("", "backend: gdn"), ("other", "needs the sglang-gdn-cache package")]
)
def test_the_flag_is_a_server_argument_that_needs_the_package(env, plugins, outcome):
    script = """
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
load_plugins()
args = ServerArgs(model_path="dummy", enable_gdn_cache=True)
args.resolve_once()
print("backend:", resolving_view(args).radix_cache_backend)
"""
    environment = os.environ | env | {"SGLANG_PLUGINS": plugins}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert outcome in done.stdout + done.stderr
