"""Every route that reaches the model honours a `cache_salt`."""

from itertools import pairwise

import pytest
import requests
from starlette.routing import Mount

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.server import Server
from testbed import metrics

pytestmark = pytest.mark.live

SECRET = "A passage that one client keeps to itself. " * 6
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
ONE = {"max_tokens": 1}
NATIVE = {"sampling_params": {"max_new_tokens": 1}}
OLLAMA = {"options": {"num_predict": 1}}
VERTEX = {"instances": [{"text": SECRET}], "parameters": NATIVE}
GENERATING = {
    "/generate": {"text": [SECRET]} | NATIVE,
    "/vertex_generate": VERTEX,
    "/invocations": CHAT | ONE,
    "/v1/chat/completions": CHAT | ONE,
    "/v1/completions": {"prompt": SECRET} | ONE,
    "/v1/responses": {"input": SECRET, "max_output_tokens": 1},
    "/v1/messages": CHAT | ONE,
    "/api/chat": CHAT | OLLAMA,
    "/api/generate": {"prompt": SECRET} | OLLAMA,
    "/v1/score": {"query": SECRET, "items": ["a"], "label_token_ids": [5]},
    "/v1/decisions": {
        "input": SECRET,
        "questions": [{"id": "a", "type": "score", "question": "?", "levels": ["low", "high"]}],
    },
    "/v1/systemone": {
        "state": SECRET,
        "questions": {"a": {"type": "score", "instructions": "?", "criteria": ["low", "high"]}},
    },
}
EMBEDDING = {
    "/encode": {"text": SECRET},
    "/classify": {"text": [SECRET]},
    "/v1/embeddings": {"input": SECRET},
    "/v2/embed": {"texts": [SECRET], "embedding_types": ["float"]},
}
FOR_OTHER_MODELS = {"/v1/rerank", "/v1/classify", "/v1/audio/transcriptions"}
"""tests/engine/frontend/test_salts.py follows a salt through these."""
WITH_NO_BODY = {"/v1/realtime"}
WITH_NO_PROMPT_TO_RUN = """
    /abort_request /add_external_corpus /api/show /begin_weight_update /checkpoint/prepare
    /checkpoint/restore /close_session /configure_logging /continue_generation
    /destroy_weights_update_group /detokenize /dump_expert_distribution_record /end_weight_update
    /flush_cache /freeze_gc /get_weights_by_name /hicache/storage-backend
    /hicache/storage-backend/clear /init_weights_send_group_for_remote_instance
    /init_weights_update_group /load_lora_adapter /load_lora_adapter_from_tensors /open_session
    /parse_function_call /pause_generation /pd_role_switch /plugin_weight_update
    /release_memory_occupation /remove_external_corpus /resume_memory_occupation
    /scale_elastic_ep /send_weights_to_remote_instance /separate_reasoning
    /set_internal_state /set_trace_level
    /slow_down /start_expert_distribution_record /start_profile /stop_expert_distribution_record
    /stop_profile /tokenize /unified-cache/external-linker /unload_lora_adapter
    /update_weight_version /update_weights_from_disk /update_weights_from_distributed
    /update_weights_from_ipc /update_weights_from_tensor /v1/detokenize /v1/messages/count_tokens
    /v1/responses/{response_id}/cancel /v1/tokenize /weights_checker
"""


def test_each_of_sglangs_routes_that_takes_input_is_known_here():
    from sglang.srt.entrypoints.http_server import app

    paths = {route.path for route in app.routes if takes_input(route)}
    paths |= {path for path, item in app.openapi()["paths"].items() if {"post", "put"} & {*item}}
    known = {*GENERATING, *EMBEDDING, *FOR_OTHER_MODELS, *WITH_NO_BODY}
    assert paths == known | {*WITH_NO_PROMPT_TO_RUN.split()}


def takes_input(route):
    """A WebSocket's route has no methods, and an included router shows only in the schema."""
    methods = getattr(route, "methods", None) or {"POST"}
    return hasattr(route, "path") and not isinstance(route, Mount) and {"POST", "PUT"} & methods


def post(server, route, body):
    model = requests.get(f"{server.url}/v1/models", timeout=60).json()["data"][0]["id"]
    named = {} if route == "/generate" else {"model": model}
    return requests.post(server.url + route, json=named | body, timeout=60)


def hits(server, route, *bodies):
    """Whether each body hit, on an empty cache. Not every route has a report."""
    server.flush()
    restored = [metrics.total(server, "sglang:gdn_cache_tokens_restored_total")]
    for body in bodies:
        reply = post(server, route, body)
        assert reply.status_code == 200, reply.text
        metrics.settle(server)
        restored.append(metrics.total(server, "sglang:gdn_cache_tokens_restored_total"))
    return [after > before for before, after in pairwise(restored)]


def check(server, route, body):
    a, b = (body | {"cache_salt": salt} for salt in "ab")
    assert hits(server, route, a, body, b, a) == [False, False, False, True]
    assert post(server, route, body | {"cache_salt": 42}).status_code == 400


@pytest.mark.parametrize("route", GENERATING)
def test_a_salted_prompt_is_hit_under_its_own_salt_alone(server, route):
    check(server, route, GENERATING[route])


@pytest.mark.parametrize(
    ("route", "salted"),
    [
        ("/api/chat", {"options": {"num_predict": 1, "cache_salt": "a"}}),
        ("/vertex_generate", {"instances": [{"text": SECRET, "cache_salt": "a"}]}),
        ("/vertex_generate", {"cache_salt": ["a"]}),
        ("/vertex_generate", {"parameters": NATIVE | {"cache_salt": "a"}}),
    ],
)
def test_a_salt_is_found_where_these_clients_put_their_own_fields(server, route, salted):
    plain = GENERATING[route]
    bodies = plain | salted, plain, plain | {"cache_salt": "a"}
    assert hits(server, route, *bodies) == [False, False, True]


def test_a_sessions_turn_is_kept_under_its_salt(server):
    def turn(salt):
        session = server.post("/open_session", {"capacity_of_str_len": 1000}).json()
        body = {"text": SECRET, "session_params": {"id": session}, "cache_salt": salt}
        reply = server.post("/generate", body | NATIVE).json()
        server.post("/close_session", {"session_id": session})
        return reply["meta_info"]["cached_tokens"] > 0

    server.flush()
    assert [turn(salt) for salt in ("a", None, "a")] == [False, False, True]


@pytest.mark.slow
def test_an_embedding_server_keeps_salts_apart(tmp_path):
    model = build_model(tmp_path, kind="qwen3_5_vl")  # The one that has a pooler.
    with Server(model, "--enable-gdn-cache", "--enable-metrics", "--is-embedding") as server:
        for route, body in EMBEDDING.items():
            check(server, route, body)
