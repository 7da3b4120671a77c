import pytest

from sglang_gdn_cache.engine.frontend import marks
from sglang_gdn_cache.engine.frontend.adjustments import Adjustments
from sglang_gdn_cache.engine.frontend.marks import dotted

MARK = {"cache_control": {"type": "ephemeral"}}


def anthropic_marks(request, adjusted=None):
    return marks.anthropic_marks(request, adjusted or Adjustments({}))


def openai_marks(request, key, adjusted=None):
    adjusted = adjusted or Adjustments({})
    return marks.openai_marks(request, key, marks.cache_options(request, adjusted), adjusted)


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


def control(ttl):
    return {"cache_control": {"type": "ephemeral", "ttl": ttl}}


@pytest.mark.parametrize(
    ("request_", "ttls", "named"),
    [
        (body(text(cache_control={})), [300], "messages.0.content.0.cache_control is {}"),
        (body(text(cache_control={"type": "x", "ttl": "1h"})), [3600], "content.0.cache_control"),
        (body(tools=[{"cache_control": "yes"}]), [300], "tools.0.cache_control is 'yes'"),
        (body(text(cache_control=False)), [], "cache_control is False"),
        (body(text(**control("30m"))), [1800], "ttl is '30m', not 5m or 1h; it is read as 1800"),
        (body(text(**control(900))), [900], "ttl is 900"),
        (body(text(**control("9" * 999 + "d"))), [86400], "read as 86400 seconds"),
        (body(text(), **control("ever")), [300], "cache_control.ttl is 'ever'"),
        (body(text(prompt_cache_breakpoint={"mode": "auto"})), [1800], "prompt_cache_breakpoint"),
        (body(text(), prompt_cache_retention="1h"), [3600], "prompt_cache_retention is '1h'"),
        (body(text(), prompt_cache_retention=[]), [], "prompt_cache_retention is []"),
        (body(text(), prompt_cache_options="on"), [], "prompt_cache_options is 'on'"),
        (body(text(), prompt_cache_options={"mode": {}}), [], "prompt_cache_options.mode"),
        (body(text(), prompt_cache_options={"prewarm": 1}), [], "prompt_cache_options.prewarm"),
    ],
)
def test_an_odd_value_is_read_as_the_nearest_and_named_by_its_path(request_, ttls, named):
    adjusted = Adjustments({})
    assert [mark.ttl for mark in openai_marks(request_, "messages", adjusted)] == ttls
    (sentence,) = adjusted.sentences
    assert named in sentence and len(sentence) < 200


def test_a_thinking_block_takes_no_mark_and_the_report_stays_short():
    adjusted = Adjustments({})
    assert anthropic_marks(body(*[{"type": "thinking", **MARK}] * 100), adjusted) == []
    assert "messages.0.content.0 is left out" in adjusted.sentences[0]
    assert len(adjusted.sentences) == 8


def test_a_mark_has_the_longest_ttl_that_its_block_was_given():
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    found = anthropic_marks(body(text(**MARK), text(**MARK), **hour))
    assert [mark.ttl for mark in found] == [300, 3600]


@pytest.mark.parametrize(("mode", "implicit"), [("explicit", []), (None, [(2, 12)])])
def test_the_requests_ttl_goes_to_its_breakpoints_and_to_the_implicit_one(mode, implicit):
    def hours(*parts):
        request = body(*parts, text(), prompt_cache_options={"ttl": "12h", "mode": mode})
        return [(mark.path[-1], mark.ttl / 3600) for mark in openai_marks(request, "messages")]

    points = {"mode": "explicit"}, {"mode": "explicit", "ttl": "30m"}
    marked = [text(prompt_cache_breakpoint=point) for point in points]
    assert hours(*marked) == [(0, 12), (1, 0.5), *implicit]
    assert hours(text(), text()) == implicit


def test_extended_retention_marks_the_end_of_the_input():
    (mark,) = openai_marks({"input": "a", "prompt_cache_retention": "24h"}, "input")
    assert mark == (("input", 0, "content", 0), 86400)
    assert openai_marks({"input": "a", "prompt_cache_retention": "in_memory"}, "input") == []
