"""A chat with tools and dropped reasoning, through the real clients.

The small model only ever reasons, so the test scripts the answers and tool calls that follow
its reasoning. Each reply's reasoning is sent back, and the template drops it a question later.
"""

import json
from itertools import pairwise, takewhile
from typing import NamedTuple

import anthropic
import openai
import pytest

from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.harness.reference import TOLERANCE
from sglang_gdn_cache.harness.server import Server
from testbed import metrics
from tests.conftest import SERVER_FLAGS
from tests.live import faults

pytestmark = pytest.mark.live

TOKENIZER = build_tokenizer()
SYSTEM = "You look after a code base. " + "Read a file before you speak of it. " * 12
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"name": name, "description": f"{name} a file"} for name in ("read", "lint")]
REASONING_TOKENS = 40


class Turn(NamedTuple):
    prompt: list[int]
    reasoning: str
    cached: int


class OpenAIChat:
    def __init__(self, server, stream=False):
        self.server, self.stream = server, stream
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        functions = [tool | {"parameters": SCHEMA, "strict": False} for tool in TOOLS]
        self.tools = [{"type": "function", "function": function} for function in functions]
        self.messages = [{"role": "system", "content": SYSTEM}]

    def ask(self, question):
        self.messages.append({"role": "user", "content": question})

    def answer(self, reasoning, text):
        self.messages.append({"role": "assistant", "reasoning_content": reasoning, "content": text})

    def call(self, reasoning, path, result):
        function = {"name": "read", "arguments": json.dumps({"path": path})}
        self.answer(reasoning, "")
        self.messages[-1]["tool_calls"] = [{"id": path, "type": "function", "function": function}]
        self.messages.append({"role": "tool", "tool_call_id": path, "content": result})

    def send(self):
        body = {"messages": self.messages, "tools": self.tools}
        prompt = self.server.post("/v1/tokenize", body).json()["tokens"]
        reasoning, prompt_tokens, cached = self.complete()
        assert prompt_tokens == len(prompt)
        return Turn(prompt, reasoning, cached)

    def complete(self):
        reply = self.client.chat.completions.create(
            model="default",
            messages=self.messages,
            tools=self.tools,
            max_tokens=REASONING_TOKENS,
            temperature=0,
            **({"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}),
        )
        if self.stream:
            *chunks, reply = reply
            parts = [chunk.choices[0].delta for chunk in chunks]
        else:
            parts = [reply.choices[0].message]
        reasoning = "".join(part.reasoning_content or "" for part in parts)
        details = reply.usage.prompt_tokens_details
        return reasoning, reply.usage.prompt_tokens, details.cached_tokens if details else 0


class AnthropicChat(OpenAIChat):
    """Keeps the chat in both forms, since only OpenAI's can be sent to /v1/tokenize."""

    def __init__(self, server, stream=False):
        super().__init__(server, stream)
        self.client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        self.history = []

    def ask(self, question):
        super().ask(question)
        self.history.append({"role": "user", "content": question})

    def answer(self, reasoning, text):
        super().answer(reasoning, text)
        thinking = {"type": "thinking", "thinking": reasoning, "signature": ""}
        blocks = [thinking, {"type": "text", "text": text}]
        self.history.append({"role": "assistant", "content": blocks})

    def call(self, reasoning, path, result):
        super().call(reasoning, path, result)
        use = {"type": "tool_use", "id": path, "name": "read", "input": {"path": path}}
        self.history[-1]["content"][-1] = use
        block = {"type": "tool_result", "tool_use_id": path, "content": result}
        self.history.append({"role": "user", "content": [block]})

    def complete(self):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(self.history):05x};"
        request = {
            "model": "default",
            "system": [{"type": "text", "text": text} for text in (billing, SYSTEM)],
            "messages": self.history,
            "tools": [tool | {"input_schema": SCHEMA} for tool in TOOLS],
            "max_tokens": REASONING_TOKENS,
            "extra_body": {"temperature": 0},
        }
        if self.stream:
            with self.client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**request)
        cached = reply.usage.cache_read_input_tokens or 0
        return reply.content[0].thinking, reply.usage.input_tokens + cached, cached


def converse(chat):
    turns = []

    def reasoning():
        turns.append(chat.send())
        return turns[-1].reasoning

    chat.ask("What does the scheduler do when memory is full? " * 4)
    chat.call(reasoning(), "scheduler.py", "def step(): evict()\n" * 12)
    chat.call(reasoning(), "pool.py", "def evict(): pass\n" * 9)
    chat.answer(reasoning(), "It evicts the checkpoint that is worth least.")
    chat.ask("Why?")
    chat.answer(reasoning(), "To make room. " * 15)
    chat.ask("Is that tested anywhere? " * 8)
    chat.call(reasoning(), "test_pool.py", "assert evict() is None")
    chat.answer(reasoning(), "Barely.")
    chat.ask("Thanks.")
    reasoning()
    return turns


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def shared(earlier, later):
    pairs = zip(earlier.prompt + encode(earlier.reasoning), later.prompt, strict=False)
    return sum(takewhile(bool, (a == b for a, b in pairs)))


def counted(server, reason):
    samples = metrics.samples(server, "sglang:gdn_cache_requests_total")
    return sum(sample.value for sample in samples if sample.labels["reason"] == reason)


def gap(reference, turn):
    return reference.greedy_gap(turn.prompt, {"output_ids": encode(turn.reasoning)})


@pytest.mark.parametrize("chat_class", [OpenAIChat, AnthropicChat])
def test_every_turn_hits_and_so_does_a_second_user(server, reference, chat_class):
    server.flush()
    turns = converse(chat_class(server))
    second_user = chat_class(server, stream=True)
    second_user.ask("Hello, is anything broken today?")
    newcomer = second_user.send()

    assert turns[0].cached == 0
    pairs = [*pairwise(turns), (turns[0], newcomer)]
    assert all(later.cached > 0 for _, later in pairs)
    recomputed = [shared(earlier, later) - later.cached for earlier, later in pairs]
    assert max(recomputed) < 128, recomputed
    assert shared(turns[2], turns[3]) < len(turns[0].prompt), "the template kept the reasoning"
    assert max(gap(reference, turn) for turn in [*turns, newcomer]) < TOLERANCE


@pytest.mark.parametrize("chat_class", [OpenAIChat, AnthropicChat])
def test_two_tool_loops_restore_all_that_each_request_shares(server, reference, chat_class):
    server.flush()
    varied = counted(server, "varies_early")
    chat, turns = chat_class(server, stream=True), []
    for query in ("Why is the scheduler slow when memory is full? " * 3, "And the pool?"):
        chat.ask(query)
        for step in range(5):
            turns.append(chat.send())
            chat.call(turns[-1].reasoning, f"{len(turns)}.py", f"def step_{step}(): pass\n" * 7)
        turns.append(chat.send())
        chat.answer(turns[-1].reasoning, "It evicts too much.")
    chat.ask("Thanks.")
    turns.append(chat.send())

    short = [
        max(shared(earlier, turn) for earlier in turns[:i]) - turn.cached
        for i, turn in enumerate(turns[1:], 1)
    ]
    print("Tokens short of all that was shared:", short)
    assert max(short) <= 4
    assert turns[6].cached < len(turns[0].prompt), "the template kept the reasoning"
    assert max(gap(reference, turn) for turn in turns[5:8]) < TOLERANCE
    assert counted(server, "varies_early") == varied


@pytest.mark.slow
def test_planted_faults_fail_the_tests_above(model, reference, tmp_path):
    switch, env = faults.switch_in(tmp_path)
    chat = test_every_turn_hits_and_so_does_a_second_user
    loops = test_two_tool_loops_restore_all_that_each_request_shares
    with Server(model, *SERVER_FLAGS, env=env) as server:
        for fault, test, complaint in (
            ("restore skipped", chat, faults.WRONG_ANSWER),
            ("restore skipped", loops, faults.WRONG_ANSWER),
            ("messages not found", loops, r"assert \d+ <= 4"),
        ):
            switch.write_text(fault)
            with pytest.raises(AssertionError, match=complaint):
                test(server, reference, OpenAIChat)
        switch.write_text("")
        chat(server, reference, OpenAIChat)
