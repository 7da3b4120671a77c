"""The parts of `verify` that need no server. tests/live/test_verify.py has the rest."""

import json
import random

import pytest

from sglang_gdn_cache.cli import main
from sglang_gdn_cache.cli.verify import conversations, endpoint
from sglang_gdn_cache.cli.verify.checkpoints import Hit
from sglang_gdn_cache.cli.verify.judge import distance, judge, precision_of
from sglang_gdn_cache.core.placement.exact import Place

QUESTION = {"role": "user", "content": "Wie spät ist es?\u2028"}
LINE = json.dumps({"messages": [QUESTION]}, ensure_ascii=False)
INFO = {
    "radix_cache_backend": "gdn",
    "disaggregation_mode": "null",
    "skip_tokenizer_init": False,
    "internal_states": [{}],
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "mamba_ssm_dtype": None,
    "quantization": None,
    "page_size": 1,
    "max_req_input_len": 8000,
    "mamba_track_interval": 256,
    "chunked_prefill_size": 512,
}


def read(tmp_path, data):
    path = tmp_path / "chats.jsonl"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return conversations.read(path)


@pytest.mark.parametrize("text", [f"{LINE}\n{LINE}", f"\ufeff{LINE}\r\n\r\n  {LINE}\r\n"])
def test_a_file_is_read_as_any_editor_saves_it(tmp_path, text):
    assert [chat.messages for chat in read(tmp_path, text)] == [[QUESTION]] * 2


def test_a_logged_request_keeps_its_tools_and_loses_its_last_reply(tmp_path):
    request = {"messages": [QUESTION, {"role": "assistant", "content": "Late."}], "tools": [{}]}
    (chat,) = read(tmp_path, json.dumps(request | {"model": "m", "stream": True}))
    assert (chat.messages, chat.options) == ([QUESTION], {"tools": [{}]})


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("\n", "has no conversations"),
        (LINE.encode("utf-16"), "not UTF-8"),
        (f"{LINE}\n{LINE[:-1]}", "line 2, column"),
        (f"[{LINE}]", 'line 1 has no list of "messages"'),
        ('{"messages": [{"from": "human", "value": "Hi"}]}', 'message 1 has no "role"'),
        ('{"messages": [{"role": "system", "content": "Hi"}]}', 'no message with the role "user"'),
        ('{"messages": [{"role": "user", "content": [{"image_url": {}}]}]}', "not all text"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_line(tmp_path, data, said):
    with pytest.raises(conversations.BadFile, match=said):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("info", "precision"),
    [
        ({}, "bfloat16"),
        ({"dtype": "half"}, "float16"),
        ({"dtype": "float"}, "float32"),
        ({"dtype": "float32", "mamba_ssm_dtype": "bfloat16"}, "bfloat16"),
        ({"kv_cache_dtype": "bf16"}, "bfloat16"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "quantised"),
        ({"quantization": "fp8"}, "quantised"),
    ],
)
def test_the_floor_is_that_of_the_coarsest_format(info, precision):
    assert precision_of(INFO | info) == precision


def shifted(nats):
    return [{token: -token - nats for token in range(1, 21)}]


def test_a_likely_token_that_a_hit_does_not_list_counts_against_it():
    assert distance([{1: -0.5}], [{2: -0.5, 3: -4.5}]) == 4


@pytest.mark.parametrize(
    ("hits", "colds", "result"),
    [
        ([0.1, 0.1, 0.1], [0, 0, 0], "sound"),
        ([0.2, 0.2, 0.2], [0, 0, 0], "wrong"),
        ([0.3, 0.3, 0.3], [0, 0, 0.15], "sound"),
        ([2.0, 0.1, 0.1], [0, 0, 0], "sound"),
        ([0.5, 0.5, 0.5], [0, 0, 0.5], "unstable"),
        ([5.0, 5.0, 5.0], [0, 0, 0.5], "wrong"),
    ],
    ids=[
        "rounding",
        "past the floor",
        "a noisy model",
        "one outlier",
        "too noisy",
        "past any noise",
    ],
)
def test_a_hit_is_held_to_the_floor_and_to_the_spread_of_cold_runs(hits, colds, result):
    hit = Hit(Place.HINT, [1], [([2], shifted(nats)) for nats in hits])
    assert judge(hit, lambda _: list(map(shifted, colds)), floor=0.15).result == result


@pytest.fixture
def verify(monkeypatch, capsys):
    """Runs the command against a fake server, in whose replies `meta(row)` has the last word."""

    def run(info, meta=lambda _: {}):
        def reply(row):
            fields = {"cached_tokens": 0, "finish_reason": {"type": "length"}}
            fields["input_top_logprobs"] = [None, [[-1.0, 1, None]]]
            return {"output_ids": [1] * 300, "meta_info": fields | meta(row)}

        def ask(_, route, body=None):
            if route == "/server_info":
                return INFO | info
            if route == "/tokenize":
                return {"tokens": list(range(400))}
            rows = body.get("logprob_start_len")
            return reply(0) if rows is None else list(map(reply, rows))

        monkeypatch.setattr(endpoint.Endpoint, "_ask", ask)
        return main(["verify"]), capsys.readouterr().out.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("info", "meta", "said"),
    [
        ({}, lambda _: {}, "No request hit the cache"),
        ({}, lambda prefix: {"cached_tokens": prefix}, "no run is cold"),
        ({}, lambda _: {"weight_version": random.random()}, "weights changed"),
        ({}, lambda _: {"input_top_logprobs": []}, "does not return the logprobs"),
        ({}, lambda _: {"finish_reason": None}, "does not answer as SGLang does"),
        ({"radix_cache_backend": None}, None, "--enable-gdn-cache"),
        ({"disaggregation_mode": "prefill"}, None, "--disaggregation-mode"),
        ({"skip_tokenizer_init": True}, None, "--skip-tokenizer-init"),
        ({"max_req_input_len": 500}, None, "leaves no room"),
    ],
)
def test_what_cannot_be_checked_does_not_pass(verify, info, meta, said):
    status, verdict = verify(info, meta)
    assert status == 2
    assert verdict.startswith("NOT CHECKED") and said in verdict
