"""Hints and reports by the ways in that the shared server does not offer."""

import base64
import io
import json
import os
import subprocess
import sys

import openai
import pytest
from PIL import Image

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client
from sglang_gdn_cache.harness.server import Server, has_gpu
from testbed import metrics

pytestmark = [pytest.mark.live, pytest.mark.slow]

MARK = {"cache_control": {"type": "ephemeral"}}

ENGINE_SCRIPT = """
import json, sys
from pathlib import Path
import sglang

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], device="cpu", dtype="float32", radix_cache_backend="gdn"
    )
    params = {"max_new_tokens": 1, "custom_params": {"gdn_checkpoints": [101]}}
    for rest in (1, 2):
        reply = engine.generate(input_ids=[0] * 101 + [rest] * 200, sampling_params=params)
    engine.shutdown()
    Path(sys.argv[2]).write_text(json.dumps(reply["meta_info"]["gdn_cache"]))
"""


@pytest.mark.skipif(has_gpu(), reason="the script asks for the CPU platform")
def test_the_python_engine_takes_hints_and_reports(model, tmp_path):
    script, output = tmp_path / "engine.py", tmp_path / "report.json"
    script.write_text(ENGINE_SCRIPT)
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, model, output], env=env, check=True, timeout=900)
    assert json.loads(output.read_text()) == {
        "kv_matched": 101,
        "restored": 101,
        "reason": "hit",
        "tier": "device",
    }


@pytest.mark.skipif(has_gpu(), reason="needs two devices there")
def test_data_parallel_ranks_report_apart_even_without_a_tokenizer(model):
    flags = "--enable-gdn-cache", "--enable-metrics", "--skip-tokenizer-init", "--dp-size", 2
    with Server(model, *flags) as server:
        client = Client(server)
        prompt = client.tokens(300)
        replies = [client.ask(prompt, routed_dp_rank=rank) for rank in (0, 1, 1)]
        server.flush()  # A reply leaves before its step's metrics are written.
        restored = metrics.samples(server, "sglang:gdn_cache_tokens_restored_total")
    reports = [reply["meta_info"]["gdn_cache"] for reply in replies]
    assert [report["reason"] for report in reports] == ["new_prompt", "new_prompt", "hit"]
    by_rank = {sample.labels["dp_rank"]: sample.value for sample in restored}
    assert by_rank == {"0": 0, "1": reports[-1]["restored"]}


class TestVisionModelWithTwoTokenizerWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        model = build_model(tmp_path_factory.mktemp("vision"), kind="qwen3_5_vl")
        flags = "--enable-gdn-cache", "--incremental-streaming-output", "--tokenizer-worker-num", 2
        with Server(model, *flags) as server:
            yield server

    def test_each_chunk_of_an_incremental_stream_has_the_report(self, server):
        client = Client(server)
        chunks = list(client.stream(client.tokens(100), 20))
        assert len(chunks) > 1
        assert {chunk["meta_info"]["gdn_cache"]["reason"] for chunk in chunks} == {"new_prompt"}

    @pytest.mark.parametrize("place", ["before", "on", "after"])
    def test_a_mark_is_found_beside_an_image(self, server, place):
        file = io.BytesIO()
        Image.new("RGB", (256, 192), "red").save(file, "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        image = {"type": "image", "source": {"type": "base64", "data": data}}
        shared = {"type": "text", "text": "s" * 300}
        server.flush()
        for letter in "xy":
            rest = {"type": "text", "text": letter * 300}
            content = {
                "before": [image, shared | MARK, rest],
                "on": [shared, image | MARK, rest],
                "after": [shared | MARK, rest, image],
            }[place]
            messages = [{"role": "user", "content": content}]
            body = {"model": "default", "max_tokens": 1, "messages": messages}
            usage = server.post("/v1/messages", body).json()["usage"]
        assert usage.get("cache_read_input_tokens", 0) > (300 if place == "after" else 348)


def test_a_background_response_has_its_report_when_it_is_retrieved(model):
    with Server(model, "--enable-gdn-cache", "--enable-response-store") as server:
        responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").responses
        request = {"model": str(model), "input": "a" * 200, "max_output_tokens": 2}
        first = responses.create(**request)
        reply = responses.create(**request, background=True, store=True)
        while reply.status in ("queued", "in_progress"):
            reply = responses.retrieve(reply.id)
    assert [each.gdn_cache["reason"] for each in (first, reply)] == ["new_prompt", "hit"]
