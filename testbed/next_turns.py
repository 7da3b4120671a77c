"""Chats through the official clients, which send back whatever the server has replied.

A generated model never ends its reasoning by itself, so its server needs `FLAGS` and `budget`. A
tool call is forced by `tool_choice`.
"""

import contextlib
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import anthropic
import openai
import requests

from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS, VOCAB_SIZE, WORD_IDS, build_tokenizer
from sglang_gdn_cache.harness.server import Server, ServerError
from testbed import metrics

FLAGS = (
    *("--reasoning-parser", "qwen3"),
    *("--tool-call-parser", "qwen3_coder"),
    "--enable-strict-thinking",
    "--enable-cache-report",
    "--enable-response-store",
)

TOKENIZER = build_tokenizer()
_LETTERS = TOKENIZER.decode(WORD_IDS)
_TOOL = {"name": "read", "description": "Read a file."}
_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "enum": ["pool.py", "tree.py"]}},
    "required": ["path"],
    "additionalProperties": False,
}
_CALL_TOKENS, _PATIENCE_SECONDS = 100, 60
# A random model would end its reply at any time, open a message of its own, or pad a call for ever.
_NO_WORDS = set(range(VOCAB_SIZE)) - {*WORD_IDS, SPECIAL_IDS["</think>"]}
_SPACES = {ord("\n"): -75} | dict.fromkeys(b" \t\r", -100)
_BIAS = {str(token): _SPACES.get(token, -50) for token in _NO_WORDS}


def budget(reasoning_tokens: int) -> dict[str, str]:
    """The environment in which a server ends each reply's reasoning after this many tokens."""
    return {"SGLANG_MAX_THINK_TOKENS": str(reasoning_tokens)}


def outcomes(server: Server) -> Counter[str]:
    """What has become of a server's guesses, on all of its ranks."""
    counts = Counter[str]()
    for sample in metrics.samples(server, "sglang:gdn_cache_ahead_guesses_total"):
        counts[sample.labels["outcome"]] += int(sample.value)
    return +counts


@contextlib.contextmanager
def guessed(server: Server, outcome: str = "computed") -> Iterator[None]:
    """Pause at the block's end, as a user who reads, until one more guess has had this outcome."""
    before = outcomes(server)
    yield
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (new := outcomes(server) - before)[outcome]:
        if time.monotonic() > deadline:
            raise ServerError(f"No guess was {outcome}, only {dict(new)}. See {server.log}.")
        time.sleep(0.05)


@dataclass
class Turn:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """When each piece of a streamed reply came."""
    prompt_tokens: int = 0
    cached: int = 0
    said: str = ""

    @property
    def computed(self) -> int:
        return self.prompt_tokens - self.cached

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class Chat:
    """Chat Completions. `extra` is added to each body."""

    def __init__(
        self,
        server: Server,
        seed: object = 0,
        stream: bool = True,
        tools: bool = False,
        **extra: Any,
    ) -> None:
        self.server, self.stream, self.has_tools, self.extra = server, stream, tools, extra
        self.client = self._connect()
        self.messages: list[Any] = []
        self._rng = random.Random(str(seed))

    def text(self, tokens: int) -> str:
        return "".join(self._rng.choices(_LETTERS, k=tokens))

    def ask(self, tokens: int, reply: int) -> Turn:
        """Ask a question of this many tokens, and let the reply run to `reply` tokens."""
        self.messages.append({"role": "user", "content": self.text(tokens)})
        return self.send(reply)

    def loop(self, steps: int, question: int, result: int, reasoning: int) -> None:
        """A question, and `steps` calls with results of this many tokens. The answer is next."""
        self.messages.append({"role": "user", "content": self.text(question)})
        for _ in range(steps):
            self.send(reasoning + _CALL_TOKENS, calls=True)
            self.give_result(self.text(result))

    def next_prompt(self, tokens: int) -> list[int]:
        """The token ids of the prompt that another question of this many tokens would make."""
        messages = [*self.messages, {"role": "user", "content": self.text(tokens)}]
        body = self.body() | {"messages": messages} | self.extra
        return self.server.post("/v1/tokenize", body).json()["tokens"]

    def body(self, calls: bool = False) -> dict[str, Any]:
        body: dict[str, Any] = {"messages": self.messages}
        if self.has_tools:
            function = _TOOL | {"parameters": _SCHEMA, "strict": True}
            body["tools"] = [{"type": "function", "function": function}]
            body |= {"tool_choice": "required", "parallel_tool_calls": False} if calls else {}
        return body

    def send(self, tokens: int, calls: bool = False) -> Turn:
        body = self.body(calls) | {"model": "default", "max_tokens": tokens, "temperature": 0}
        if self.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        turn, message = Turn(), {"role": "assistant", "content": "", "reasoning_content": ""}
        for reply in self._replies(
            body, self.extra | ({"logit_bias": _BIAS} if tokens > 1 else {})
        ):
            for choice in reply["choices"]:
                if _add(choice.get("delta") or choice["message"], message):
                    turn.arrivals.append(time.perf_counter())
        self.messages.append(message)
        usage, turn.said = reply["usage"], message["content"]
        turn.prompt_tokens = usage["prompt_tokens"]
        turn.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return turn

    def _replies(self, body: dict[str, Any], extra: dict[str, Any]) -> Iterator[Any]:
        reply = self.client.chat.completions.create(**body, extra_body=extra)
        return (each.model_dump() for each in (reply if self.stream else [reply]))

    def _connect(self) -> Any:
        return openai.OpenAI(base_url=f"{self.server.url}/v1", api_key="none", max_retries=0)

    def give_result(self, result: str) -> None:
        call = self.messages[-1]["tool_calls"][0]["id"]
        self.messages.append({"role": "tool", "tool_call_id": call, "content": result})


def _add(delta: dict[str, Any], message: dict[str, Any]) -> bool:
    """Add a streamed delta, or a whole reply, to its message. False if it was empty."""
    parts = {key: delta.get(key) or "" for key in ("content", "reasoning_content")}
    for key, part in parts.items():
        message[key] += part
    for call in delta.get("tool_calls") or ():
        function = {"name": call["function"]["name"], "arguments": ""}
        calls = message.setdefault("tool_calls", [{"id": call["id"], "function": function}])
        calls[0]["function"]["arguments"] += call["function"]["arguments"] or ""
    return any(parts.values()) or bool(delta.get("tool_calls"))


class BareChat(Chat):
    """Streams without the official client, which is too slow to time many streams at once."""

    def _connect(self) -> Any:
        return requests.Session()

    def _replies(self, body: dict[str, Any], extra: dict[str, Any]) -> Iterator[Any]:
        url = f"{self.server.url}/v1/chat/completions"
        with self.client.post(url, json=body | extra, stream=True, timeout=300) as response:
            response.raise_for_status()
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))


class Messages(Chat):
    """Anthropic's Messages, always streamed."""

    def send(self, tokens: int, calls: bool = False) -> Turn:
        body: dict[str, Any] = {"messages": self.messages, "max_tokens": tokens}
        if self.has_tools:
            body["tools"] = [_TOOL | {"input_schema": _SCHEMA}]
        if calls:
            body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
        extra = {"temperature": 0} | self.extra
        with self.client.messages.stream(model="default", **body, extra_body=extra) as stream:
            reply = stream.get_final_message()
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        self.messages.append({"role": "assistant", "content": blocks})
        cached = reply.usage.cache_read_input_tokens or 0
        said = "".join(block.get("text", "") for block in blocks)
        return Turn(prompt_tokens=reply.usage.input_tokens + cached, cached=cached, said=said)

    def _connect(self) -> Any:
        return anthropic.Anthropic(base_url=self.server.url, api_key="none", max_retries=0)

    def give_result(self, result: str) -> None:
        call = self.messages[-1]["content"][-1]["id"]
        block = {"type": "tool_result", "tool_use_id": call, "content": result}
        self.messages.append({"role": "user", "content": [block]})


class Responses(Chat):
    """OpenAI's Responses, with the history left to the server by `previous_response_id`."""

    _previous: Any = None

    def send(self, tokens: int, calls: bool = False) -> Turn:
        body: dict[str, Any] = {"input": self.messages, "max_output_tokens": tokens}
        if self.has_tools:
            body["tools"] = [_TOOL | {"type": "function", "parameters": _SCHEMA, "strict": False}]
        if calls:
            body |= {"tool_choice": "required", "parallel_tool_calls": False}
        if self._previous is not None:
            body["previous_response_id"] = self._previous.id
        reply = self.client.responses.create(
            model=str(self.server.model), temperature=0, **body, extra_body=self.extra
        )
        self._previous, self.messages, usage = reply, [], reply.usage
        cached = usage.input_tokens_details.cached_tokens
        return Turn(prompt_tokens=usage.input_tokens, cached=cached, said=reply.output_text)

    def give_result(self, result: str) -> None:
        call = self._previous.output[-1].call_id
        self.messages.append({"type": "function_call_output", "call_id": call, "output": result})
