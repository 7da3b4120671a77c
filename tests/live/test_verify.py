"""`verify` passes a sound server, and fails one with any fault that spoils a state."""

import contextlib
import io
import json

import pytest
import requests

from sglang_gdn_cache.cli import main
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.server import Server
from testbed import metrics
from tests.live import faults

pytestmark = pytest.mark.live

SNAPSHOTS = {"learned", "part", "hint", "branch", "prompt", "system", "query", "message"}
RESTORE_FAULTS = ["restore skipped", "one layer left out", "windows left out"]
# Each family takes its snapshots in a way of its own, which one fault spoils.
SNAPSHOT_FAULTS = {
    "qwen3_5": "snapshot one token short",
    "nemotron_h": "snapshot of the forward's end",
}
KEY = "a-clients-key"


def verify(server, *options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["verify", server.url, "--json", *map(str, options)])
    return status, json.loads(output.getvalue())


def kinds(report, result):
    return {check["kind"] for check in report["checks"] if check["result"] == result}


def test_a_sound_server_passes_at_every_kind_of_checkpoint(server):
    def saves():
        metrics.settle(server)
        found = metrics.samples(server, "sglang:gdn_cache_saves_total")
        return {sample.labels["place"]: sample.value for sample in found}

    server.flush()
    before = saves()
    status, report = verify(server)
    assert (status, report["verdict"], report["precision"]) == (0, "sound", "float32")
    assert (kinds(report, "sound"), report["unreached"]) == (set(Place), {})
    assert {place for place, count in saves().items() if count > before[place]} == set(Place)


@pytest.mark.slow
class TestEachFamilyAndDtype:
    @pytest.fixture(scope="class")
    @classmethod
    def planted(cls, tmp_path_factory):
        return faults.switch_in(tmp_path_factory.mktemp("faults"))

    @pytest.fixture(
        scope="class",
        params=[(kind, dtype) for kind in SNAPSHOT_FAULTS for dtype in ("float32", "bfloat16")],
        ids=" ".join,
    )
    @classmethod
    def faulty(cls, request, planted, tmp_path_factory):
        kind, dtype = request.param
        model = build_model(tmp_path_factory.mktemp("model"), kind)
        flags = "--enable-gdn-cache", "--dtype", dtype, "--chunked-prefill-size", 1024
        planted[0].write_text("")
        with Server(model, *flags, env=planted[1]) as server:
            server.kind, server.dtype = kind, dtype
            yield server

    @pytest.mark.parametrize("fault", ["", *RESTORE_FAULTS, "snapshot"])
    def test_only_a_wrong_state_fails(self, faulty, planted, fault):
        planted[0].write_text(SNAPSHOT_FAULTS[faulty.kind] if fault == "snapshot" else fault)
        status, report = verify(faulty)
        for result in "sound", "unstable", "wrong":
            if found := [c["difference"] for c in report["checks"] if c["result"] == result]:
                print(f"{len(found)} {result}, off by {min(found):.2g} to {max(found):.2g}")
        assert (status, report["precision"]) == (1 if fault else 0, faulty.dtype)
        # A Mamba2 forward has one snapshot, and the last message is not worth a cut for another.
        missed = {"message"} if faulty.kind == "nemotron_h" else set()
        missed |= {"rung"} - kinds(report, "sound")  # It needs snapshots, and free slots.
        assert fault or kinds(report, "sound") == set(Place) - missed


@pytest.mark.slow
def test_it_takes_a_file_and_a_key_names_what_it_missed_and_flushes_nothing(model, tmp_path):
    class Keyed(Server):
        def post(self, route, body=None):
            headers = {"Authorization": f"Bearer {KEY}"}
            return requests.post(self.url + route, json=body, headers=headers, timeout=600)

    switch, env = faults.switch_in(tmp_path)
    chat = [{"role": role, "content": role * 40} for role in ("system", "user", "assistant")]
    file = tmp_path / "chats.jsonl"
    file.write_text(json.dumps({"messages": chat}))
    flags = "--api-key", KEY, "--enable-deterministic-inference", "--chunked-prefill-size", -1
    # Such a server keeps nothing in a reply, and has no chunks.
    absent = {"decode", "reply", "chunk"}
    with Keyed(model, "--enable-gdn-cache", *flags, env=env) as server:
        client = Client(server)
        client.ask(prompt := client.tokens(300))

        status, report = verify(server)
        assert (status, report["checks"]) == (2, [])
        assert "--api-key" in report["message"]

        status, report = verify(server, "--api-key", KEY, "--conversations", file)
        assert (status, report["unreached"].keys()) == (0, {"query", "message", *absent})
        assert all(kind in report["message"] for kind in report["unreached"])

        switch.write_text("messages not found")
        status, report = verify(server, "--api-key", KEY)
        assert (status, report["unreached"].keys()) == (0, {"system", "query", "message", *absent})
        assert cached(client.ask(prompt)) > 0
