"""Tokenizes a body just as its route does, to find the depths of its marks."""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from starlette.datastructures import State

from sglang_gdn_cache.engine.frontend.exchange import Api
from sglang_gdn_cache.engine.frontend.mark_depths import MarkDepths
from sglang_gdn_cache.engine.frontend.marks import Json, Mark, Path, content_key, dotted
from sglang_gdn_cache.engine.seams import backport
from sglang_gdn_cache.engine.seams.client_shapes import (
    ChatServing,
    MessagesServing,
    Prompt,
    ResponsesServing,
)

logger = logging.getLogger(__name__)


def hints_for(api: Api, body: Json, marks: Sequence[Mark], app: State) -> list[tuple[int, int]]:
    """The hint and the ttl of each mark that can be placed."""
    paths = [mark.path for mark in marks]
    if api is Api.RESPONSES:
        body, paths = _chat_body(body), [_as_chat_path(path) for path in paths]
    serving = getattr(app, _SERVINGS[api])
    try:
        hints = _depths(api, serving).hints(body, paths)
    # A template may refuse a shortened chat. The request itself is sound, and is served.
    except Exception as error:
        logger.warning("No checkpoints for a request's marks: %r", error)
        return []
    for mark, hint in zip(marks, hints, strict=True):
        if hint is None:
            logger.info("No checkpoint for the mark on %s: its depth is unknown", dotted(mark.path))
    return [(hint, mark.ttl) for mark, hint in zip(marks, hints, strict=True) if hint is not None]


_SERVINGS = {
    Api.MESSAGES: "anthropic_serving",
    Api.CHAT: "openai_serving_chat",
    Api.RESPONSES: "openai_serving_responses",
}


@functools.cache
def _depths(api: Api, serving: object) -> MarkDepths:
    """One for each route, so that it remembers that route's tools and system prompts."""
    return MarkDepths(functools.partial(_TOKENIZERS[api], serving))


def _messages(serving: MessagesServing, body: Json) -> Sequence[int]:
    chat = serving.openai_serving_chat
    return _ids(chat, render_chat(chat, as_chat(serving, AnthropicMessagesRequest(**body))))


def _chat(serving: ChatServing, body: Json) -> Sequence[int]:
    return _ids(serving, render_chat(serving, ChatCompletionRequest(**body)))


def _responses(serving: ResponsesServing, body: Json) -> Sequence[int]:
    items = [
        _renamed(item, "content", "output") if item.get("type", "").endswith("_output") else item
        for item in body["messages"]
    ]
    # The method awaits nothing, and this thread has no loop.
    prompt = asyncio.run(render_response(serving, ResponsesRequest(**body, input=items)))
    return _ids(serving, prompt)


_TOKENIZERS: dict[Api, Callable[..., Sequence[int]]] = {
    Api.MESSAGES: _messages,
    Api.CHAT: _chat,
    Api.RESPONSES: _responses,
}


@backport
def as_chat(serving: MessagesServing, request: object) -> object:
    return serving._convert_to_chat_completion_request(request)


@backport
def render_chat(serving: ChatServing, request: object) -> Prompt:
    internal, _ = serving._convert_to_internal_request(request)
    return internal.input_ids or internal.text


@backport
async def render_response(serving: ResponsesServing, request: object) -> Prompt:
    tokenizer = serving.tokenizer_manager.tokenizer
    _, (prompt,), _, _ = await serving._make_request(request, None, tokenizer)
    return prompt


def _ids(serving: ChatServing, prompt: Prompt) -> Sequence[int]:
    return serving.tokenizer_manager.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt


def _chat_body(body: Json) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    return body | {"messages": [_renamed(item, content_key(item), "content") for item in items]}


def _as_chat_path(path: Path) -> Path:
    return path if path[0] == "tools" else ("messages", path[1], "content", *path[3:])


def _renamed(item: Json, old: str, new: str) -> Json:
    return {new if key == old else key: value for key, value in item.items()}
