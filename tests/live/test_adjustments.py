"""A caching field is advice: whatever it holds, the request is answered."""

import json

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed import metrics

pytestmark = pytest.mark.live

MARK = {"cache_control": {"type": "ephemeral"}}
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def ask(server):
    model = requests.get(f"{server.url}/v1/models", timeout=60).json()["data"][0]["id"]

    def ask(route, on_parts, fields, stream=False):
        """The report of a request that has a text part for each of `on_parts`."""
        kind = "input_text" if route == RESPONSES else "text"
        parts = [{"type": kind, "text": f"Part {i}."} | on for i, on in enumerate(on_parts)]
        chat = [{"role": "user", "content": parts}]
        body = {
            RESPONSES: {"input": chat, "max_output_tokens": 1},
            COMPLETIONS: {"prompt": "Hello", "max_tokens": 1},
        }.get(route, {"messages": chat, "max_tokens": 1})
        body |= {"model": model, "stream": stream} | fields
        reply = requests.post(server.url + route, json=body, timeout=60)
        assert reply.status_code == 200 and '"error":{' not in reply.text, reply.text
        return json.JSONDecoder().raw_decode(reply.text.partition('"gdn_cache":')[2])[0]

    return ask


def counts(server):
    samples = metrics.samples(server, "sglang:gdn_cache_adjusted_fields_total")
    return {sample.labels["field"]: sample.value for sample in samples}


def control(ttl):
    return {"cache_control": {"type": "ephemeral", "ttl": ttl}}


@pytest.mark.parametrize(
    ("route", "on_parts", "fields", "field", "named"),
    [
        (MESSAGES, [{"cache_control": {}}], {}, "cache_control", "content.0.cache_control is {}"),
        (MESSAGES, [control("30m")], {}, "cache_control", "read as 1800 seconds"),
        (MESSAGES, [MARK] * 5, {}, "mark", "messages.0.content.0 is left out"),
        (CHAT, [MARK] * 5, {}, "mark", "messages.0.content.0 is left out"),
        (CHAT, [{}], {"prompt_cache_retention": "1h"}, "prompt_cache_retention", "3600 seconds"),
        (CHAT, [{}], {"prompt_cache_key": 42}, "prompt_cache_key", "is 42"),
        (CHAT, [MARK], {"input_ids": [5, 6]}, "mark", "input_ids"),
        (CHAT, [MARK], {"custom_params": {"gdn_checkpoints": [1, 2, 3, 4]}}, "mark", "limit is 4"),
        (RESPONSES, [{"prompt_cache_breakpoint": 1}], {}, "prompt_cache_breakpoint", "is 1"),
        (COMPLETIONS, [], {"prompt_cache_options": []}, "prompt_cache_options", "is []"),
    ],
)
def test_an_odd_field_is_answered_reported_and_counted(
    server, ask, route, on_parts, fields, field, named
):
    before = counts(server)
    for stream in False, True:
        (sentence,) = ask(route, on_parts, fields, stream)["adjusted"]
        assert named in sentence
    assert counts(server) == before | {field: before[field] + 2}


def test_the_nearest_value_takes_effect_and_a_sound_one_is_not_reported(server, ask):
    reports = []
    for mark in MARK, {"cache_control": {}}, control("30m"):
        server.flush()
        reports.append(ask(MESSAGES, [mark, {}], {}))
    assert len({report["saved"] for report in reports}) == 1
    assert ["adjusted" in report for report in reports] == [False, True, True]


def test_a_chat_that_cannot_be_rendered_around_its_mark_is_answered(ask):
    """A tool's mark is found by altering its schema, and this schema is no object."""
    tool = {"type": "function", "function": {"name": "a", "parameters": True}}
    (sentence,) = ask(CHAT, [{}], {"tools": [tool | MARK]})["adjusted"]
    assert "left out" in sentence


WORDS = "ephemeral", "explicit", "implicit", "5m", "30m", "1H", "24h", "0s", "-1h", "1e99d", ""
SCALARS = st.one_of(
    st.sampled_from(WORDS),
    st.sampled_from([None, True, False, 0, -1, 42, 0.5, 1e308, 2**70]),
    st.text(max_size=3),
)
OBJECTS = st.dictionaries(st.sampled_from(["type", "mode", "ttl", "prewarm", "scope"]), SCALARS)
ODD = SCALARS | OBJECTS | st.lists(OBJECTS, max_size=1) | st.dictionaries(st.just("ttl"), OBJECTS)
FIELDS = "cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([CHAT, MESSAGES, RESPONSES, COMPLETIONS]), st.booleans(), st.data())
def test_no_value_in_a_caching_field_fails_a_request(ask, route, stream, data):
    # On this route, SGLang's own schema takes only an object as a text block's mark.
    on_a_part = {"cache_control": OBJECTS if route == MESSAGES else ODD}
    on_a_part["prompt_cache_breakpoint"] = ODD
    on_parts = st.lists(st.fixed_dictionaries({}, optional=on_a_part), min_size=1, max_size=6)
    fields = st.fixed_dictionaries({}, optional=dict.fromkeys(FIELDS, ODD))
    sentences = ask(route, data.draw(on_parts), data.draw(fields), stream).get("adjusted", [])
    assert not [each for each in sentences if "could not be rendered" in each or len(each) > 200]
