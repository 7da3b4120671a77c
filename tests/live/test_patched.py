"""A copy of SGLang with patches/ applied. Past the launcher, it runs the same code as stock."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.version import is_patched
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server
from testbed.fork import SERIES, apply
from testbed.probes import plugin_env
from tests.engine import intrusions
from tests.live.test_parity import ENDINGS, cold_and_warm_errors

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(is_patched(), reason="the installed SGLang is patched already"),
]

ROOT = Path(__file__).parents[2]
SLOTS = 12
WRAPPED = sorted(seam.target for seam in seams.table() if seam.use is seams.Use.WRAPPED)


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
    def test_the_package_wraps_what_it_wraps_on_stock(self, patched, fork, process):
        seen = seen_by(process, patched, fork)
        assert Path(seen["sglang"]).is_relative_to(fork)
        assert [name for name in seen["intrusions"] if name.startswith("sglang.")] == WRAPPED

    def test_our_options_and_our_sizing_apply(self, patched):
        log = patched.log.read_text()
        assert "greedy-dual eviction" in log
        assert f"up to {SLOTS // 2} running requests" in log

    @pytest.mark.parametrize("ending", ENDINGS)
    def test_hits_give_the_logprobs_of_transformers(self, patched, reference, ending):
        assert max(cold_and_warm_errors(patched, reference, ending)) <= TOLERANCE

    def test_a_hint_hits_and_every_chunk_of_the_reply_says_so(self, client, reference):
        prompt = client.tokens(400)
        client.ask(prompt, sampling={"custom_params": {"gdn_checkpoints": [137]}})
        chunks = list(client.stream(prompt[:137] + client.tokens(30), 3))
        assert len(chunks) > 1
        for chunk in chunks:
            report = chunk["meta_info"]["gdn_cache"]
            assert (cached(chunk), report["restored"], report["reason"]) == (137, 137, "hit")
        assert client.worst_error(reference) <= TOLERANCE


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
    assert seen["cache"] == "UnifiedRadixCache"
    assert seen["intrusions"] == sorted(seam.target for seam in seams.table() if seam.at_launch)


@pytest.mark.slow
def test_doctor_sees_the_series(model, env):
    command = [sys.executable, "-m", "sglang_gdn_cache.cli", "doctor", "--json"]
    command += ["--", "--model-path", str(model), "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    details = {f["subject"]: f["detail"] for f in json.loads(done.stdout)["findings"]}
    assert done.returncode == 0, done.stdout
    assert (details["patches/"], details["flags"]) == ("applied", "supported")


@pytest.mark.slow
def test_the_help_of_sglang_serve_lists_the_flag_and_our_options(env):
    command = [sys.executable, "-c", "from sglang.cli.main import main; main()", "serve", "--help"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert "\n  --enable-gdn-cache" in done.stdout and "\n  --gdn-cache-eviction" in done.stdout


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
