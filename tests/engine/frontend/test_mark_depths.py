import copy
import json
import random
from types import SimpleNamespace

import pytest
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing

from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.engine.frontend.mark_depths import MarkDepths

TOKENIZER = build_tokenizer()
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


def text(name):
    return {"type": "text", "text": f"{'filler ' * 200}{name}."}


def tool(name):
    return {"name": name, "input_schema": {"type": "object", "title": name}}


def call(name):
    return {"type": "tool_use", "id": name, "name": "a", "input": {"path": name}}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


BODY = {
    "model": "m",
    "max_tokens": 5,
    "tools": [tool("a"), tool("b"), {"type": "bash_20250124", "name": "bash"}],
    "system": [text("rules"), text("today")],
    "messages": [
        user(text("document"), text("question")),
        assistant(text("plan"), call("one"), call("two")),
        user(result("one", text("first")["text"]), result("two", [text("x"), text("second")])),
        assistant(text("answer")),
        user({"type": "text", "text": "spaced.\n\n"}, text("follow-up")),
        assistant(text("again"), call("three")),
        user(result("three", "")),
    ],
}


class Route:
    """SGLang's conversion and the small model's template, counting the tokens made."""

    def __init__(self):
        chat = SimpleNamespace(supports_inline_system=False, native_tool_loading=False)
        chat.supports_native_reasoning_history = lambda: True
        self.serving = AnthropicServing(chat)
        self.tokens = 0

    def __call__(self, body):
        request = AnthropicMessagesRequest(**body)
        chat = self.serving._convert_to_chat_completion_request(request).model_dump()
        for message in chat["messages"]:
            for item in message.get("tool_calls") or []:
                item["function"]["arguments"] = json.loads(item["function"]["arguments"])
        ids = TOKENIZER.apply_chat_template(
            chat["messages"], tools=chat["tools"], add_generation_prompt=True, return_dict=False
        )
        self.tokens += len(ids)
        return ids


def prefix_at(body, mark):
    (hint,) = MarkDepths(Route()).hints(body, [mark])
    return hint and TOKENIZER.decode(Route()(body)[:hint])


ENDINGS = [
    (("tools", 0), '"title": "a"'),
    (("tools", 1), '"title": "b"'),
    (("tools", 2), '"title": "b"'),
    (("system", 0), " rules"),
    (("system", 1), " today"),
    (("messages", 0, "content", 0), " document"),
    (("messages", 0, "content", 1), " question"),
    (("messages", 1, "content", 0), " plan"),
    (("messages", 1, "content", 1), "one\n</parameter>\n<"),
    (("messages", 1, "content", 2), "two\n</parameter>\n<"),
    (("messages", 2, "content", 0), " first"),
    (("messages", 2, "content", 1, "content", 0), " x"),
    (("messages", 2, "content", 1), " second"),
    (("messages", 3, "content", 0), " answer"),
    (("messages", 4, "content", 0), "spaced"),
    (("messages", 5, "content", 0), " again"),
    (("messages", 6, "content", 0), "user\n<tool_response>\n"),
]


@pytest.mark.parametrize(("mark", "ending"), ENDINGS)
def test_a_mark_lands_at_the_end_of_its_block(mark, ending):
    before = copy.deepcopy(BODY)
    assert prefix_at(BODY, mark).endswith(ending)
    assert before == BODY


def test_marks_land_together_where_each_does_alone():
    rng, ids = random.Random(0), Route()(BODY)
    marks = [mark for mark, _ in ENDINGS if mark[0] == "messages"]
    alone = {mark: prefix_at(BODY, mark) for mark in marks}
    for _ in range(12):
        chosen = rng.sample(marks, 4)
        hints = MarkDepths(Route()).hints(BODY, chosen)
        assert [TOKENIZER.decode(ids[:hint]) for hint in hints] == [alone[m] for m in chosen]


@pytest.mark.parametrize("later", [[], [assistant(text("answer")), user(text("query"))]])
def test_an_early_mark_counts_the_reasoning_that_the_template_keeps(later):
    thought = {"type": "thinking", "thinking": "Let me look. " * 30, "signature": ""}
    loop = [assistant(thought, call("one")), user(result("one", "first."))]
    loop += [assistant(call("two")), user(result("two", "long " * 2000))]
    body = BODY | {"messages": [user(text("question")), *loop, *later]}
    prefix = prefix_at(body, ("messages", 2, "content", 0))
    assert prefix.endswith("\nfirst") and ("Let me look." in prefix) == (not later)


def test_a_message_given_as_a_string_is_one_block():
    body = BODY | {"messages": [{"role": "user", "content": "question."}]}
    assert prefix_at(body, ("messages", 0, "content", 0)).endswith("\nquestion")


def test_a_mark_is_counted_from_the_side_that_has_no_image():
    def hint(*blocks):
        body = BODY | {"messages": [user(*blocks)]}
        return MarkDepths(Route()).hints(body, [("messages", 0, "content", 1)])[0]

    assert hint(IMAGE, text("a"), text("b")) < 0 < hint(text("a"), text("b"), IMAGE)
    assert hint(IMAGE, text("a"), IMAGE) is None


def test_a_later_turn_of_a_long_chat_is_not_tokenized_again():
    route = Route()
    depths = MarkDepths(route)
    depths.hints(BODY, [("tools", 1), ("system", 1)])
    route.tokens = 0
    body = BODY | {"messages": BODY["messages"][:4] * 5 + [user(text("last"))]}
    hints = depths.hints(body, [("tools", 1), ("system", 1), ("messages", 20, "content", 0)])
    assert all(hints)
    assert route.tokens < len(Route()(body)) / 80


def long_text(name):
    return {"type": "text", "text": f"{name} " * 2000}


def test_four_early_marks_cost_only_the_text_before_them_and_only_once():
    route = Route()
    depths = MarkDepths(route)
    chat = [(assistant if i % 2 else user)(long_text(i)) for i in range(20)]
    marks = [("messages", i, "content", 0) for i in range(4)]
    body = {"model": "m", "messages": [*chat, user(text("first"))], "max_tokens": 1}
    hints = depths.hints(body, marks)
    assert route.tokens < len(Route()(body)) / 4
    route.tokens = 0
    assert depths.hints(body | {"messages": [*chat, user(text("second"))]}, marks) == hints
    assert route.tokens == 0


@pytest.mark.parametrize("mark", [("system", 0), ("messages", 0, "content", 0)])
def test_what_is_remembered_is_not_shared_between_tenants(mark):
    route = Route()
    depths = MarkDepths(route)
    depths.hints(BODY, [mark], "a")
    once = route.tokens
    depths.hints(BODY, [mark], "b")
    assert route.tokens == 2 * once


def test_a_span_is_remembered_only_after_the_same_prefix():
    """Otherwise a reply's timing would tell of text in the middle of another's prompt."""

    def cost(depths, route, opening):
        blocks = long_text(opening), text("form"), text("value"), text("rest")
        before, body = route.tokens, BODY | {"messages": [user(*blocks)]}
        depths.hints(body, [("messages", 0, "content", i) for i in (1, 2)])
        return route.tokens - before

    route = Route()
    depths = MarkDepths(route)
    assert cost(depths, route, "a") == cost(depths, route, "b") > cost(depths, route, "a")
