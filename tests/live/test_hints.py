import anthropic
import pytest
import requests

from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE

pytestmark = pytest.mark.live

MARK = {"cache_control": {"type": "ephemeral"}}
SHARED = "A passage that many requests have in common. " * 9


@pytest.fixture
def client(server, request):
    server.flush()
    return Client(server, request.node.name)


@pytest.fixture
def messages(server):
    server.flush()
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def hints(value):
    return {"custom_params": {"gdn_checkpoints": value}}


def test_each_named_depth_hits_exactly_on_its_first_reuse(client, reference):
    prompt = client.tokens(900)
    client.ask(prompt, sampling=hints([501, 37, -150, 222]))
    for depth in (750, 501, 222, 37):
        assert cached(client.ask(prompt[:depth] + client.tokens(20), 3)) == depth
    assert client.worst_error(reference) < TOLERANCE


def test_the_openai_routes_take_the_same_field(server, client):
    prompt = client.tokens(500)
    server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1, **hints([201])})
    reply = server.post("/v1/completions", {"prompt": [*prompt[:201], 5, 6], "max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 201


@pytest.mark.parametrize(
    ("value", "named"),
    [([5, 11], "[1]"), (["5"], "[0]"), ([[5]], "[0]"), (5, " must be a list"), ([1] * 5, " has 5")],
)
def test_a_bad_hint_gets_a_400_that_names_it(server, value, named):
    body = {"input_ids": [7] * 10, "sampling_params": hints(value)}
    response = requests.post(f"{server.url}/generate", json=body, timeout=60)
    assert response.status_code == 400
    assert f"gdn_checkpoints{named}" in response.json()["error"]["message"]


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def in_tool(mark, rest):
    tools = [
        {"name": "a", "description": SHARED, "input_schema": {"type": "object"}, **mark},
        {"name": "b", "description": rest, "input_schema": {"type": "object"}},
    ]
    return {"tools": tools, "messages": [{"role": "user", "content": "Hello"}]}


def in_system(mark, rest):
    system = [text(SHARED, **mark), text(rest)]
    return {"system": system, "messages": [{"role": "user", "content": "Hello"}]}


def in_message(mark, rest):
    content = [text(SHARED, **mark), text(rest), text("?")]  # The last part needs no mark.
    return {"messages": [{"role": "user", "content": content}]}


def in_tool_result(mark, rest):
    calls = [{"type": "tool_use", "id": name, "name": "a", "input": {}} for name in "12"]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": SHARED, **mark},
        {"type": "tool_result", "tool_use_id": "2", "content": rest},
    ]
    chat = [("user", "Hello"), ("assistant", calls), ("user", results)]
    return {"messages": [{"role": role, "content": content} for role, content in chat]}


@pytest.mark.parametrize("build", [in_tool, in_system, in_message, in_tool_result])
def test_cache_control_turns_a_first_reuse_into_a_hit(server, messages, build):
    def reused(mark):
        server.flush()
        for rest in ("x" * 300, "y" * 300):
            reply = messages.create(model="default", max_tokens=1, **build(mark, rest))
        return reply.usage.cache_read_input_tokens or 0

    assert reused({}) < len(SHARED) <= reused(MARK)
