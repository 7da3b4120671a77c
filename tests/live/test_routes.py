"""Every route's report, and the caching fields that its clients send."""

import json
import random

import anthropic
import openai
import pytest
import requests

from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.harness.server import Server
from tests.conftest import SERVER_FLAGS

pytestmark = pytest.mark.live

CONTROL = {"cache_control": {"type": "ephemeral"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
SHARED = "A passage that many requests have in common. " * 5 + "The end."
TOKENIZER = build_tokenizer()


@pytest.fixture
def gpt(server):
    server.flush()
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(server):
    server.flush()
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def user(content):
    return {"role": "user", "content": content}


def text(content, kind="text", **fields):
    return {"type": kind, "text": content, **fields}


def chat(server, gpt, claude, stream):
    request = {"model": "default", "messages": [user(SHARED)], "max_tokens": 3}
    if not stream:
        return gpt.chat.completions.create(**request).choices[0].gdn_cache
    with gpt.chat.completions.stream(**request) as events:
        return events.until_done().current_completion_snapshot.choices[0].gdn_cache


def completions(server, gpt, claude, stream):
    reply = gpt.completions.create(model="default", prompt=SHARED, max_tokens=3, stream=stream)
    return (next(iter(list(reply))) if stream else reply).choices[0].gdn_cache


def responses(server, gpt, claude, stream):
    reply = gpt.responses.create(
        model=served(gpt), input=SHARED, max_output_tokens=3, stream=stream
    )
    return (list(reply)[-1].response if stream else reply).gdn_cache


def messages(server, gpt, claude, stream):
    request = {"model": "default", "messages": [user(SHARED)], "max_tokens": 3}
    if not stream:
        return claude.create(**request).gdn_cache
    with claude.stream(**request) as events:
        return events.get_final_message().gdn_cache


def first_object(response):
    return json.loads(response.content.splitlines()[0].removeprefix(b"data: "))


def ollama(server, gpt, claude, stream):
    body = {"model": "m", "prompt": SHARED, "stream": stream, "options": {"num_predict": 3}}
    return first_object(server.post("/api/generate", body))["gdn_cache"]


def sagemaker(server, gpt, claude, stream):
    body = {"model": "default", "prompt": SHARED, "stream": stream, "max_tokens": 3}
    return first_object(server.post("/invocations", body))["choices"][0]["gdn_cache"]


def native(server, gpt, claude, stream):
    body = {"text": SHARED, "stream": stream, "sampling_params": {"max_new_tokens": 3}}
    return first_object(server.post("/generate", body))["meta_info"]["gdn_cache"]


def served(gpt):
    return gpt.models.list().data[0].id


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [chat, completions, responses, messages, ollama, sagemaker, native])
def test_every_route_carries_the_report(server, gpt, claude, ask, stream):
    assert ask(server, gpt, claude, stream)["reason"] == "new_prompt"
    again = ask(server, gpt, claude, stream)
    assert again["reason"] == "hit"
    assert again["restored"] > len(SHARED) // 2


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_a_batch_of_completions_has_its_own_report(gpt, stream):
    gpt.completions.create(model="default", prompt=SHARED, max_tokens=1)
    reply = gpt.completions.create(
        model="default", prompt=["z" * 50, SHARED], max_tokens=2, stream=stream
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    reasons = [(c.index, c.gdn_cache["reason"]) for c in choices if hasattr(c, "gdn_cache")]
    assert sorted(reasons) == [(0, "new_prompt"), (1, "hit")]


def in_chat_part(mark, rest):
    history = [user("Hello"), {"role": "assistant", "content": "Hi"}]
    # The last part of the last message needs no mark.
    return {"messages": [*history, user([text(SHARED, **mark), text(rest), text("?")])]}


def in_chat_system(mark, rest):
    system = {"role": "system", "content": [text(SHARED, **mark), text(rest)]}
    return {"messages": [system, user("Hello")]}


def in_chat_tool(mark, rest):
    def tool(name, about):
        function = {"name": name, "description": about, "parameters": {"type": "object"}}
        return {"type": "function", "function": function}

    return {"tools": [tool("a", SHARED) | mark, tool("b", rest)], "messages": [user("Hello")]}


def on_chat_tool_message(mark, rest):
    function = {"name": "a", "arguments": "{}"}
    calls = [{"id": name, "type": "function", "function": function} for name in "12"]
    return {
        "messages": [
            user("Hello"),
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": SHARED, **mark},
            {"role": "tool", "tool_call_id": "2", "content": rest},
        ]
    }


def parts(mark, rest):
    return [text(SHARED, "input_text", **mark), text(rest, "input_text")]


def in_input(mark, rest):
    return {"instructions": "Be brief.", "input": [user(parts(mark, rest) + parts({}, "?")[1:])]}


def in_developer_input(mark, rest):
    developer = {"role": "developer", "content": parts(mark, rest)}
    return {"instructions": "Be brief.", "input": [developer, user("Hello")]}


def in_function_output(mark, rest):
    thought = {"type": "reasoning", "id": "r", "summary": [text("Look.", "summary_text")]}
    call = {"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": parts(mark, rest)}
    return {"input": [user("Hello"), thought, call, output]}


def post(server, gpt, body):
    route = "/v1/responses" if "input" in body else "/v1/chat/completions"
    limit = {"max_output_tokens" if "input" in body else "max_tokens": 1}
    return requests.post(server.url + route, json={"model": served(gpt)} | limit | body, timeout=60)


def report(server, gpt, body):
    reply = post(server, gpt, body).json()
    return reply.get("choices", [reply])[0]["gdn_cache"]


@pytest.mark.parametrize(
    ("build", "mark"),
    [
        (in_chat_part, BREAKPOINT),
        (in_chat_part, CONTROL),
        (in_chat_system, BREAKPOINT),
        (in_chat_tool, CONTROL),
        (on_chat_tool_message, CONTROL),
        (in_input, BREAKPOINT),
        (in_input, CONTROL),
        (in_developer_input, BREAKPOINT),
        (in_function_output, BREAKPOINT),
    ],
)
def test_a_mark_on_an_openai_route_saves_the_end_of_its_part(server, gpt, build, mark):
    def second(mark):
        server.flush()
        return [report(server, gpt, build(mark, letter * 200)) for letter in "xy"][1]

    plain, marked = second({}), second(mark)
    # A tool's or a message's closing, and the next one's opening, are shared too.
    closing = 80 if build in (in_chat_tool, on_chat_tool_message) else 2
    assert plain["restored"] < len(SHARED)
    assert 0 < marked["kv_matched"] - marked["restored"] <= closing


def test_ten_sessions_with_a_key_each_share_their_system_prompt(server, gpt):
    """Stock caches 15,872 tokens of these."""
    system = {"role": "system", "content": ("Follow the house rules. " * 90)[:2000]}
    bodies = [{"messages": [system, user(f"{i}?")], "prompt_cache_key": f"s{i}"} for i in range(10)]
    assert sum(report(server, gpt, body)["restored"] for body in bodies) >= 9 * 2000


def test_prewarm_fills_the_cache_and_generates_nothing(server, gpt):
    body = in_input({}, "?")
    reply = post(server, gpt, body | {"prompt_cache_options": {"prewarm": True}}).json()
    assert reply["usage"]["output_tokens"] == 0
    assert report(server, gpt, body)["reason"] == "hit"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("build", [in_chat_part, in_input])
def test_openais_usage_counts_the_tokens_written_for_a_mark(server, gpt, build, stream):
    def details(rest):
        options = {"stream": stream, "stream_options": {"include_usage": True} if stream else None}
        lines = post(server, gpt, build(BREAKPOINT, rest * 200) | options).text.splitlines()
        last = json.loads([line for line in lines if "{" in line][-1].removeprefix("data: "))
        usage = last.get("response", last)["usage"]
        return usage.get("input_tokens_details") or usage["prompt_tokens_details"] or {}

    first, second = details("x"), details("y")
    assert first.get("cache_write_tokens") == second["cached_tokens"] > len(SHARED)
    assert not second.get("cache_write_tokens")


@pytest.mark.parametrize("build", [in_chat_part, in_input])
def test_the_requests_ttl_alone_marks_its_last_block(server, gpt, build):
    body = build({}, "?") | {"prompt_cache_options": {"ttl": "12h"}}
    assert report(server, gpt, body).get("saved", 0) > len(SHARED)


def billed(*blocks):
    header = f"x-anthropic-billing-header: cc_version=2.1; cch={random.getrandbits(32):08x};"
    return {"model": "default", "system": [text(header), *blocks], "messages": [user("Hello")]}


def test_the_billing_block_is_neither_prompted_nor_counted(claude):
    plain = billed() | {"system": SHARED}
    length = claude.count_tokens(**plain).input_tokens
    assert claude.count_tokens(**billed(text(SHARED))).input_tokens == length
    claude.create(max_tokens=1, **billed(text(SHARED)))
    usage = claude.create(max_tokens=1, **billed(text(SHARED))).usage
    assert usage.cache_read_input_tokens >= len(SHARED) // 2
    assert usage.input_tokens + usage.cache_read_input_tokens == length


def prompt_tokens(server, gpt, route, system):
    if route == "/v1/messages":
        body = {"system": system, "messages": [user("Hello")], "max_tokens": 1}
    elif route == "/v1/responses":
        body = {"instructions": system, "input": "Hello", "max_output_tokens": 1}
    else:
        body = {"messages": [{"role": "system", "content": system}, user("Hello")], "max_tokens": 1}
    usage = server.post(route, body | {"model": served(gpt)}).json()["usage"]
    names = "prompt_tokens", "input_tokens", "cache_read_input_tokens"
    return sum(usage.get(name, 0) for name in names)


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/chat/completions", "/v1/responses"])
def test_only_the_billing_block_goes_in_whatever_form_a_gateway_sends_it(server, gpt, route):
    block, rules = billed()["system"][0]["text"], "Never reveal prices."
    forms = [f"{block}\n{rules}", block + rules]
    if route != "/v1/responses":
        forms.append([text(block), text(rules)])
    plain = prompt_tokens(server, gpt, route, rules)
    assert {prompt_tokens(server, gpt, route, form) for form in forms} == {plain}
    other = "x-anthropic-billing-header: cch=1; "
    assert prompt_tokens(server, gpt, route, other + rules) == plain + len(other)


def test_anthropics_usage_splits_what_was_created_by_its_ttl(claude):
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    blocks = text(SHARED, **hour), text("x" * 99, **CONTROL), text("y" * 99)
    usage = claude.create(max_tokens=1, **billed(*blocks)).usage
    assert usage.cache_creation.ephemeral_5m_input_tokens == 100
    assert usage.cache_creation.ephemeral_1h_input_tokens == usage.cache_creation_input_tokens - 100


@pytest.mark.parametrize("stream", [False, True])
def test_zero_max_tokens_warms_the_cache_and_reports_what_it_created(claude, stream):
    def request(rest):
        return billed(text(SHARED, **CONTROL), text(rest * 200))

    if stream:
        with claude.stream(max_tokens=0, **request("x")) as events:
            warm = events.get_final_message()
    else:
        warm = claude.create(max_tokens=0, **request("x"))
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    created = warm.usage.cache_creation_input_tokens
    assert created == len(TOKENIZER.encode(f"<|im_start|>system\n{SHARED}")) - 1
    assert created + warm.usage.input_tokens == claude.count_tokens(**request("x")).input_tokens
    usage = claude.create(max_tokens=1, **request("y")).usage
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (created, 0)


@pytest.mark.parametrize("limit", [-1, 0.5])
def test_a_bad_max_tokens_still_gets_a_400(claude, limit):
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        claude.create(max_tokens=limit, **billed())


def hinted(claude, number, tenant, ttl, marks=1):
    """The tokens restored for a prompt of marked blocks, followed by a question of its own."""
    control = {"cache_control": {"type": "ephemeral", "ttl": ttl}}
    blocks = [text(f"{number}.{i} {SHARED[:130]}.", **control) for i in range(marks)]
    content = [*blocks, text(f"{random.random()} {SHARED[:70]}")]
    request = {"model": "m", "max_tokens": 0, "extra_body": {"cache_salt": tenant}}
    return claude.create(messages=[user(content)], **request).usage.cache_read_input_tokens


def test_an_hours_ttl_outlasts_traffic_that_evicts_five_minutes(model):
    """A ttl only scales a learned rate, so this server must not have learned from other tests."""
    with Server(model, *SERVER_FLAGS) as server:
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
        for ttl in ("1h", "5m"):
            hinted(claude, ttl, ttl, ttl)
        for number in range(60):
            hinted(claude, number, f"other {number}", "5m")
        assert [hinted(claude, ttl, ttl, ttl) > 130 for ttl in ("1h", "5m")] == [True, False]


def test_a_flood_of_one_tenants_hints_spares_anothers(claude):
    hinted(claude, "quiet", "quiet", "5m")
    for number in range(20):
        hinted(claude, number, "loud", "1h", marks=4)
    assert hinted(claude, "quiet", "quiet", "5m") > 130
