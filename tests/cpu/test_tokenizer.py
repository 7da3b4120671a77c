import random

from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS, VOCAB_SIZE, WORD_IDS, build_tokenizer

TOKENIZER = build_tokenizer()
QUESTION = {"role": "user", "content": "Q"}


def render(*messages, **options):
    return TOKENIZER.apply_chat_template(
        list(messages), add_generation_prompt=True, tokenize=False, **options
    )


def test_words_and_text_round_trip():
    words = random.Random(0).sample(WORD_IDS, len(WORD_IDS))
    assert TOKENIZER.encode(TOKENIZER.decode(words).strip()) == words
    text = "café 🙂 ,\n\t<think>x</think>"
    assert TOKENIZER.decode(TOKENIZER.encode(text), skip_special_tokens=True) == text


def test_the_named_ids_are_the_tokenizers():
    assert len(TOKENIZER) == VOCAB_SIZE
    assert all(TOKENIZER.encode(token) == [i] for token, i in SPECIAL_IDS.items())


def test_a_new_question_drops_earlier_reasoning():
    reply = {"role": "assistant", "content": "why</think>A"}
    assert render(QUESTION, reply, QUESTION) == (
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


def test_a_tool_result_keeps_the_reasoning_that_called_for_it():
    tools = [{"type": "function", "function": {"name": "ls"}}]
    call = {"function": {"name": "ls", "arguments": {"path": "/"}}}
    reply = {"role": "assistant", "reasoning_content": "why", "tool_calls": [call]}
    first = render(QUESTION, tools=tools)
    assert '"name": "ls"' in first.split("<|im_end|>")[0]
    assert render(QUESTION, reply, {"role": "tool", "content": "bin"}, tools=tools) == first + (
        "why\n</think>\n\n<tool_call>\n<function=ls>\n<parameter=path>\n/\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nbin\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
