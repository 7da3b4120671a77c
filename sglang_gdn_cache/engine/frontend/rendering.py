"""Tokenizes a body just as its route does, to find the depths of its marks."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from starlette.datastructures import State

from sglang_gdn_cache.engine.frontend.exchange import Api
from sglang_gdn_cache.engine.frontend.mark_depths import MarkDepths
from sglang_gdn_cache.engine.frontend.marks import Json, Path, content_key
from sglang_gdn_cache.engine.seams import backport
from sglang_gdn_cache.engine.seams.client_shapes import (
    ChatServing,
    MessagesServing,
    Prompt,
    ResponsesServing,
)


def hints_for(
    api: Api, body: Json, paths: Sequence[Path], tenant: object, app: State
) -> list[int | None]:
    """The hint for the mark at each path, or None. It raises whatever a template raises."""
    if api is Api.RESPONSES:
        body, paths = _chat_body(body), [_as_chat_path(path) for path in paths]
    return _depths(api, getattr(app, _SERVINGS[api])).hints(body, paths, tenant)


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
