"""Seeded traffic over every route and shape of request, to send to two servers and compare.

An episode is a generator of requests, which may build each on the replies so far. Each has text of
its own, so the servers need no flush between them.
"""

import base64
import io
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import requests
from PIL import Image

from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS, WORD_IDS
from sglang_gdn_cache.harness.client import stream
from sglang_gdn_cache.harness.server import Server
from testbed import metrics

FLAGS = (
    *("--enable-metrics", "--enable-streaming-session"),
    *("--chunked-prefill-size", 1024, "--served-model-name", "default"),
)
IMAGE_SLOT = [SPECIAL_IDS[f"<|{name}|>"] for name in ("vision_start", "image_pad", "vision_end")]
TO_THE_END = {"temperature": 0, "ignore_eos": True}

Json = dict[str, Any]


class Answer(NamedTuple):
    status: int
    cached: float
    """For each prompt, by SGLang's own counter, since not every route's reply has it."""


@dataclass
class Side:
    """One server's part in an episode."""

    server: Server
    rng: random.Random
    answers: list[Answer] = field(default_factory=list)
    judged: list[tuple[list[int], Json, list[Image.Image]]] = field(default_factory=list)
    """Prompts, with their replies and images, for a judge."""

    def post(self, route: str, body: Json, prompts: int = 1) -> Any:
        before = self._cached()
        response = requests.post(self.server.url + route, json=body, timeout=600)
        self.answers.append(Answer(response.status_code, (self._cached() - before) / prompts))
        is_json = response.ok and response.headers["content-type"] == "application/json"
        return response.json() if is_json else None

    def generate(self, prompt: list[int], reply: int, n: int = 1, **fields: Any) -> Any:
        sampling = TO_THE_END | {"max_new_tokens": reply, "n": n}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        return self.post("/generate", body | fields, n)

    def tokens(self, count: int) -> list[int]:
        return self.rng.choices(WORD_IDS, k=count)

    def words(self, count: int) -> str:
        return "".join(self.rng.choices("abcdefghijklmnopqrstuvwxyz", k=count))

    def length(self) -> int:
        """Most are near a multiple of 64, where the two caches round differently."""
        near = 64 * self.rng.choice((0, 1, 1, 2, 8)) + self.rng.randint(-2, 17)
        return max(1, self.rng.choice((near, near, self.rng.randint(1, 1300))))

    def image(self) -> tuple[Image.Image, str]:
        picture = Image.frombytes("RGB", (128, 96), self.rng.randbytes(128 * 96 * 3))
        encoded = io.BytesIO()
        picture.save(encoded, "PNG")
        return picture, "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()

    def _cached(self) -> int:
        return metrics.total(self.server, "sglang:cached_tokens_total")


def token_turns(side: Side) -> None:
    """Each prompt is sent again, continued without its reply, or continued with it."""
    for _ in range(8):
        prompt = side.tokens(side.length())
        for _ in range(3):
            reply = side.generate(prompt, side.rng.choice((1, 2, 12)))
            side.judged.append((prompt, reply, []))
            kept = side.rng.choice((None, [], reply["output_ids"]))
            prompt = prompt if kept is None else prompt + kept + side.tokens(side.length())


def groups(side: Side) -> None:
    for length in (65, 79, 520):
        side.generate(side.tokens(length), 2, n=8)
    side.post("/v1/chat/completions", _chat([_user(side.words(55))]) | {"n": 4}, 4)
    shared = side.tokens(200)
    for _ in range(2):
        batch = [shared + [token] * 70 for token in WORD_IDS[:3]]
        side.post("/generate", {"input_ids": batch, "sampling_params": {"max_new_tokens": 1}}, 3)


def aborted_reply(side: Side) -> None:
    prompt, rid = side.tokens(230), side.words(12)
    chunks = stream(side.server, prompt, 2000, sampling=TO_THE_END, rid=rid, logprobs=False)
    seen = next(chunk for chunk in chunks if len(chunk["output_ids"]) >= 30)["output_ids"][:30]
    side.server.post("/abort_request", {"rid": rid})
    list(chunks)
    side.judged.append((prompt + seen, side.generate(prompt + seen, 2), []))


def images(side: Side) -> None:
    prompt, pictures = side.tokens(100), []
    for adds in (True, False, True, False):
        pictures += [side.image()] * adds
        prompt = prompt + IMAGE_SLOT * adds + side.tokens(70)
        reply = side.generate(prompt, 2, image_data=[url for _, url in pictures])
        side.judged.append((prompt, reply, [picture for picture, _ in pictures]))


def session(side: Side, streaming: bool, image_turns: range) -> None:
    opening = {"capacity_of_str_len": 0, "streaming": streaming}
    params = {"id": side.server.post("/open_session", opening).json()}
    history, pictures = [], []
    for turn in range(5):
        new, fields = side.tokens(150), {}
        if turn in image_turns:
            picture, url = side.image()
            new, fields = new + IMAGE_SLOT + side.tokens(30), {"image_data": [url]}
            pictures = [*pictures, picture]
        reply = side.generate(new, 8, session_params=params, **fields)
        side.judged.append((history + new, reply, pictures))
        history = history + new + reply["output_ids"]
        params = params if streaming else params | {"rid": reply["meta_info"]["id"]}
    side.server.post("/close_session", {"session_id": params["id"]})


def _user(text: Any) -> Json:
    return {"role": "user", "content": text}


def _chat(messages: list[Json]) -> Json:
    return {"model": "default", "messages": messages, "max_tokens": 2, "temperature": 0}


def _plain(messages: list[Json]) -> str:
    return "".join(message["content"] for message in messages)


_OLLAMA = {"model": "default", "options": {"num_predict": 2, "temperature": 0}}
ROUTES: dict[str, Callable[[list[Json]], Json]] = {
    "/v1/chat/completions": _chat,
    "/invocations": _chat,
    "/v1/messages": _chat,
    "/v1/completions": lambda m: {"model": "default", "prompt": _plain(m), "max_tokens": 2},
    "/v1/responses": lambda m: {"model": "default", "input": m, "max_output_tokens": 4},
    "/api/chat": lambda m: _OLLAMA | {"messages": m},
    "/api/generate": lambda m: _OLLAMA | {"prompt": _plain(m)},
    "/generate": lambda m: {"text": _plain(m), "sampling_params": {"max_new_tokens": 2}},
    "/vertex_generate": lambda m: {
        "instances": [{"text": _plain(m)}],
        "parameters": {"sampling_params": {"max_new_tokens": 2}},
    },
}


def chat_turns(side: Side, route: str) -> None:
    """A first prompt, the same again as a stream where there is one, and two more turns."""
    messages = [_user(side.words(64 + side.length()))]
    for turn in range(4):
        side.post(route, ROUTES[route](messages) | {"stream": turn == 1})
        if turn:
            answer = {"role": "assistant", "content": side.words(20)}
            messages = [*messages, answer, _user(side.words(side.length() // 3 + 1))]


def keyed_sessions(side: Side) -> None:
    system = {"role": "system", "content": side.words(600)}
    for _ in range(5):
        body = _chat([system, _user(side.words(30))]) | {"prompt_cache_key": side.words(8)}
        side.post("/v1/chat/completions", body)


def odd_advice(side: Side) -> None:
    """Caching fields that stock ignores, with values that no vendor has defined."""
    texts = [{"type": "text", "text": side.words(40)} for _ in range(5)]
    marked = [
        [texts[0] | {"cache_control": {}}],
        [texts[0] | {"cache_control": {"type": "ephemeral", "ttl": "30m"}}],
        [text | {"cache_control": {"type": "ephemeral"}} for text in texts],
    ]
    for content in marked:
        for route in "/v1/messages", "/v1/chat/completions":
            side.post(route, _chat([_user(content)]))
    for advice in {"prompt_cache_retention": "1h"}, {"prompt_cache_key": 42}:
        for route in "/v1/chat/completions", "/v1/completions", "/v1/responses":
            side.post(route, ROUTES[route]([_user(side.words(20))]) | advice)


def cut_prompts(side: Side) -> None:
    for _ in range(3):
        whole = side.tokens(side.rng.randint(300, 900))
        side.generate(whole, 1)
        for _ in range(4):
            side.generate(whole[: side.rng.randrange(len(whole))] + side.tokens(30), 1)


def episodes() -> Iterator[tuple[str, Callable[[Side], None]]]:
    """All whose prompts hold earlier ones whole, or are new."""
    for episode in token_turns, groups, aborted_reply, images, keyed_sessions, odd_advice:
        yield episode.__name__, episode
    for route in ROUTES:
        yield route, partial(chat_turns, route=route)
    for streaming in (False, True):
        for name, turns in ("text", range(0)), ("images", range(5)), ("late images", range(2, 4)):
            kind = "streaming session" if streaming else "session"
            yield f"{kind} with {name}", partial(session, streaming=streaming, image_turns=turns)
