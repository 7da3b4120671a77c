import logging
from array import array

import pytest
from msgspec.structs import replace

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.core.prefix import common_length
from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.engine.frontend.markers import Markers

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [
    {"role": "user", "content": "First?"},
    {"role": "assistant", "content": "One."},
    {"role": "user", "content": "\nSecond?"},
]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {}}}

# A template, its special tokens, and the text that opens a question and a reply.
STYLES = {
    "one marker per role": (
        "{% if tools %}<S>tools<M>{{ tools | tojson }}<E>{% endif %}{% for m in messages %}"
        "<{{ m.role[0] | upper }}>{{ m.role }}<M>{{ m.content }}<E>{% endfor %}"
        "{% if add_generation_prompt %}<A>assistant<M>{% endif %}",
        ["<S>", "<U>", "<A>", "<M>", "<E>"],
        "<U>",
        "<A>",
    ),
    "headers after a BOS": (
        "{{ bos_token }}{% for m in messages %}<H>{{ m.role }}</H>\n\n{{ m.content }}<E>"
        "{% endfor %}{% if add_generation_prompt %}<H>assistant</H>\n\n{% endif %}",
        ["<H>", "</H>", "<E>"],
        "<H>user",
        "<H>assistant",
    ),
    "an unmarked system prompt": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}<A>"
        "{% elif m.role == 'assistant' %}</think>{{ m.content }}<E>{% else %}{{ m.content }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<think>{% endif %}",
        ["<U>", "<A>", "<E>"],
        "<U>",
        "<A>",
    ),
    "no closing token": (
        "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}",
        ["<system>", "<user>", "<assistant>"],
        "<user>",
        "<assistant>",
    ),
}


@pytest.fixture(scope="module")
def chatml():
    return build_tokenizer()


@pytest.fixture(scope="module")
def markers(chatml):
    return Markers.learn(chatml)


def with_template(template, special=()):
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<BOS>"})
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def render(tokenizer, messages, prompt=True, **options):
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=prompt, **options
    )


def ids(tokenizer, text):
    return array("q", tokenizer.encode(text, add_special_tokens=False))


def messages_in(markers, tokens):
    return replace(markers.find(tokens), specials=b"")


def expected(tokenizer, text, question, reply, header=""):
    offsets = text.index(question), text.rindex(question), text.rindex(reply)
    depths = (len(ids(tokenizer, text[:offset])) for offset in offsets)
    return Boundaries(*depths, reply_header=len(ids(tokenizer, reply + header)))


@pytest.mark.parametrize("options", [{}, {"tools": [TOOL]}, {"enable_thinking": False}])
def test_a_chatml_prompt_has_all_three_boundaries(chatml, markers, options):
    text = render(chatml, [SYSTEM, *CHAT], **options)
    assert messages_in(markers, ids(chatml, text)) == expected(
        chatml, text, "<|im_start|>user", "<|im_start|>assistant", "\n"
    )


@pytest.mark.parametrize("style", STYLES)
def test_markers_come_from_the_template_not_from_chatml(style):
    template, special, question, reply = STYLES[style]
    tokenizer = with_template(template, special)
    header = {"one marker per role": "assistant<M>", "headers after a BOS": "</H>\n\n"}.get(
        style, ""
    )
    markers = Markers.learn(tokenizer)
    text = render(tokenizer, [SYSTEM, *CHAT], tools=[TOOL])
    assert messages_in(markers, ids(tokenizer, text)) == expected(
        tokenizer, text, question, reply, header
    )
    assert markers.find(ids(tokenizer, render(tokenizer, CHAT))).system_end is None


def test_a_prompt_that_opens_with_a_question_has_no_system_end(chatml, markers):
    text = render(chatml, CHAT[:1])
    assert messages_in(markers, ids(chatml, text)) == Boundaries(
        None, 0, len(ids(chatml, text)) - 13, 11
    )


def test_the_next_turn_parts_from_a_prompt_at_the_end_of_its_reply_header(chatml, markers):
    first, second = (ids(chatml, render(chatml, chat)) for chat in (CHAT[:1], CHAT))
    found = markers.find(first)
    assert found.reply_start + found.reply_header == common_length(first, second, 1)


def test_several_leading_system_messages_end_together(chatml, markers):
    head = "<|im_start|>system\nA<|im_end|>\n" * 3
    found = markers.find(ids(chatml, head + "<|im_start|>user\nB<|im_end|>\n"))
    assert found.system_end == len(ids(chatml, head))


@pytest.mark.parametrize("last", ["user\nB<|im_end|>\n", "user\nB", "assistant\nB<|im_end|>\n", ""])
def test_without_a_generation_prompt_the_last_message_is_a_real_one(chatml, markers, last):
    found = markers.find(ids(chatml, f"<|im_start|>system\nA<|im_end|>\n<|im_start|>{last}"))
    assert replace(found, specials=b"") == Boundaries(
        system_end=11, last_message=11, reply_start=None
    )


def test_a_reply_that_the_client_has_begun_counts_as_the_generation_prompt(chatml, markers):
    text = "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nThe answer is"
    assert messages_in(markers, ids(chatml, text)) == Boundaries(None, 0, 9, 11)


@pytest.mark.parametrize("tokens", [[], [5], list(range(1000))])
def test_tokens_without_markers_have_no_boundaries(markers, tokens):
    assert markers.find(array("q", tokens)) == Boundaries()


def test_the_tokens_can_still_grow_after_a_search(chatml, markers):
    tokens = ids(chatml, render(chatml, CHAT))
    found = markers.find(tokens)
    tokens.extend([7] * 100)  # Raises BufferError if a view of the array survives.
    assert markers.find(tokens) == found


def test_a_bos_that_opens_every_message_is_kept_in_the_markers(markers):
    tokenizer = build_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    assert Markers.learn(tokenizer) == markers


def test_a_template_file_takes_the_place_of_the_tokenizers(chatml, markers, tmp_path, caplog):
    path = tmp_path / "chat.jinja"
    path.write_text(chatml.chat_template)
    assert Markers.learn(with_template("{{ messages[-1].content }}"), str(path)) == markers
    assert not caplog.text
    assert Markers.learn(chatml, "vicuna_v1.1") == markers
    assert "not vicuna_v1.1" in caplog.text


def test_a_template_without_a_system_role_still_gives_markers(chatml):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    markers = Markers.learn(with_template(refusal + chatml.chat_template))
    assert markers.find(ids(chatml, render(chatml, CHAT[:1]))).reply_start == 14


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ raise_exception('broken') }}",
        "{{ messages[-1].content }}",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    ],
)
def test_an_unusable_template_finds_nothing_and_says_so_once(chatml, template, caplog):
    with caplog.at_level(logging.WARNING):
        markers = Markers.learn(template and with_template(template))
    assert messages_in(markers, ids(chatml, render(chatml, [SYSTEM, *CHAT]))) == Boundaries()
    assert caplog.text.count("No checkpoints at message boundaries") == 1


def step(path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"path": path}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    return [reply, {"role": "tool", "content": f"Text of {path}"}]


@pytest.mark.parametrize("results_as_user", [False, True])
def test_a_tool_loop_is_rewritten_from_the_end_of_its_query(chatml, markers, results_as_user):
    loop = [SYSTEM, *CHAT, *step("a"), *step("b")]
    if results_as_user:
        loop[-1] = {"role": "user", "content": "<tool_response>\nb\n</tool_response>"}
    during = render(chatml, loop)
    after = render(chatml, [*loop, *CHAT[1:]])
    kept = during[: next(i for i, char in enumerate(during) if char != after[i])]
    assert kept.endswith("Second?<|im_end|>\n<|im_start|>assistant\n<t")
    query_end = len(ids(chatml, kept.removesuffix("<t")))
    assert markers.find(ids(chatml, during)).query_end == query_end
    assert markers.find(ids(chatml, after)).query_end is None


def test_a_template_that_rewrites_nothing_has_no_query_to_keep(chatml):
    keeping = with_template(chatml.chat_template.replace("loop.index0 > last.question", "true"))
    text = render(keeping, [*CHAT, *step("a")])
    found = Markers.learn(keeping).find(ids(keeping, text))
    assert found.last_message is not None
    assert found.query_end is None


def test_a_depth_is_in_a_reply_from_its_opener_to_the_next_message(chatml, markers):
    tokens = ids(chatml, render(chatml, CHAT))
    inside = [depth for depth in range(len(tokens) - 13) if markers.in_reply(tokens, depth)]
    assert (
        chatml.decode(tokens[inside[0] - 1 : inside[-1]])
        == "<|im_start|>assistant\nOne.<|im_end|>\n"
    )


def test_the_latest_special_tokens_are_counted_from_the_end_by_their_kind(chatml, markers):
    tokens = ids(chatml, render(chatml, [*CHAT, *step("a") * 40]))
    tokens[1] = 1 << 40  # As SGLang pads an image.
    result = chatml.convert_tokens_to_ids("<tool_response>")
    depths = [depth for depth, token in enumerate(tokens) if token == result][::-1]
    listed = markers.find(tokens).listed(len(tokens))
    assert [listed.get((result, count)) for count in (0, 1, 24, 39)] == [
        *(depths[count] for count in (0, 1, 24)),
        None,
    ]
