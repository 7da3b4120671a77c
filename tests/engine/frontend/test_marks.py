import pytest

from sglang_gdn_cache.engine.frontend.marks import anthropic_marks, dotted, openai_marks

MARK = {"cache_control": {"type": "ephemeral"}}


def find_marks(request):
    return [mark.path for mark in anthropic_marks(request)]


def text(**fields):
    return {"type": "text", "text": "a", **fields}


def body(*blocks, **fields):
    return {"messages": [{"role": "user", "content": list(blocks)}], **fields}


def test_marks_are_found_on_tools_system_blocks_and_tool_results():
    result = {"type": "tool_result", "content": [text(), text(**MARK)], **MARK}
    request = body(result, tools=[{"name": "a"}, {"name": "b", **MARK}], system=[text(**MARK)])
    assert [dotted(mark) for mark in find_marks(request)] == [
        "tools.1",
        "system.0",
        "messages.0.content.0.content.1",
        "messages.0.content.0",
    ]


def test_a_mark_on_the_request_stands_for_its_last_block():
    last = [("messages", 0, "content", 1)]
    assert find_marks(body(text(), text(), **MARK)) == last
    assert find_marks(body(text(), text(**MARK), **MARK)) == last


def test_null_marks_and_a_tools_own_fields_are_no_marks():
    call = {"type": "tool_use", "input": {"cache_control": "no-store"}}
    assert find_marks(body(text(cache_control=None), call, system="plain")) == []


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (body(text(cache_control={"type": "forever"})), "messages.0.content.0.cache_control"),
        (body(tools=[{"cache_control": "yes"}]), "tools.0.cache_control"),
        (body(cache_control={"type": "ephemeral", "ttl": "2d"}), "cache_control.ttl"),
        (body({"type": "thinking", **MARK}), "messages.0.content.0.cache_control"),
        (body(*[text(**MARK)] * 5), "messages.0.content.4.cache_control"),
    ],
)
def test_a_bad_mark_is_named_by_its_path(request_, named):
    with pytest.raises(ValueError) as error:
        find_marks(request_)
    assert str(error.value).startswith(named)


def test_a_mark_has_the_longest_ttl_that_its_block_was_given():
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    marks = anthropic_marks(body(text(**MARK), text(**MARK), **hour))
    assert [mark.ttl for mark in marks] == [300, 3600]


def test_openai_keeps_the_latest_four_breakpoints_and_they_inherit_the_requests_ttl():
    point = {"mode": "explicit"}
    parts = [text(prompt_cache_breakpoint=point)] * 5
    parts.append(text(prompt_cache_breakpoint=point | {"ttl": "30m"}))
    marks = openai_marks(body(*parts, prompt_cache_options={"ttl": "12h"}), "messages")
    assert [(mark.path[-1], mark.ttl / 3600) for mark in marks] == [
        (2, 12),
        (3, 12),
        (4, 12),
        (5, 0.5),
    ]


def test_extended_retention_marks_the_end_of_the_input():
    (mark,) = openai_marks({"input": "a", "prompt_cache_retention": "24h"}, "input")
    assert mark == (("input", 0, "content", 0), 86400)
    assert openai_marks({"input": "a", "prompt_cache_retention": "in_memory"}, "input") == []
