"""The boundaries that only a chat's body shows."""

from array import array
from types import SimpleNamespace

import pytest

from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.engine.frontend import parts
from sglang_gdn_cache.engine.frontend.instructions import moved_in
from sglang_gdn_cache.engine.frontend.markers import Markers
from testbed.rewrites import render, said

IMAGE = {"type": "image_url", "image_url": {"url": ""}}


def texts(*contents):
    return [{"type": "text", "text": text} for text in contents]


def starts(content, custom_params=None):
    chat, sampling = [said("user", content)], {"custom_params": custom_params}
    parts.carry(chat, list, sampling)
    shown = Markers.learn(build_tokenizer()).find(array("q", render(chat)))
    return parts.starts_in(SimpleNamespace(sampling_params=SimpleNamespace(**sampling)), shown)


def test_the_last_parts_are_found_a_token_early():
    assert starts(texts("a" * 500, "b" * 70, "c" * 9)) == (6 + 570 - 1, 6 + 500 - 1)


@pytest.mark.parametrize(
    "content", ["plain", texts("only"), [IMAGE, *texts("Why?")], texts("a", "b" * 5000), []]
)
def test_nothing_is_tokenized_again_for(content):
    assert starts(content) == ()


@pytest.mark.parametrize("sent", ["x", [None, "1", -5, 1e9, 1 << 70], {"a": 1}])
def test_a_client_that_writes_the_internal_field_stops_nothing(sent):
    assert starts("plain", {"gdn_parts": sent}) == ()


@pytest.mark.parametrize(
    ("items", "index"),
    [
        (["user", "assistant", "developer", "user"], 2),
        (["developer", "user", "assistant", "user", "system"], 4),
        (["user", "function_call", "function_call_output", "developer"], 3),
        (["developer", "user"], None),
        (["user", "developer"], None),
        (["user", "assistant", "developer", "user", "assistant", "user"], None),
    ],
)
def test_only_an_instruction_that_is_new_in_a_later_turn_is_reported(items, index):
    sentence = moved_in({"input": [{"type" if "_" in each else "role": each} for each in items]})
    assert sentence is None if index is None else f" input.{index} " in sentence


def test_a_stored_response_counts_as_an_earlier_turn():
    body = {"input": [{"role": "developer"}, {"role": "user"}], "previous_response_id": "r"}
    assert " input.0 " in moved_in(body)
    assert moved_in(body | {"input": "Hello"}) is None
