"""Tokenizes a body just as its route does, to find its marks or to guess its next turn."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from starlette.datastructures import State

from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.exchange import Api, Exchange
from sglang_gdn_cache.engine.frontend.mark_depths import MarkDepths
from sglang_gdn_cache.engine.frontend.marks import Path, content_key
from sglang_gdn_cache.engine.seams import uses


def hints_for(
    api: Api, body: Json, paths: Sequence[Path], tenant: object, app: State
) -> list[int | None]:
    """The hint for the mark at each path, or None. It raises whatever a template raises."""
    if api is Api.RESPONSES:
        body, paths = _chat_body(body), [_as_chat_path(path) for path in paths]
    return _depths(api, getattr(app, _SERVINGS[api])).hints(body, paths, tenant)


def chat_of(exchange: Exchange, app: State) -> ChatCompletionRequest:
    """The chat that a request of any of the three APIs stands for."""
    if exchange.api is Api.MESSAGES:
        return _as_chat(app.anthropic_serving, exchange.body)
    return exchange.chat or ChatCompletionRequest(**exchange.body)


_SERVINGS = {
    Api.MESSAGES: "anthropic_serving",
    Api.CHAT: "openai_serving_chat",
    Api.RESPONSES: "openai_serving_responses",
}


@functools.cache
def _depths(api: Api, serving: object) -> MarkDepths:
    """The one `MarkDepths` of a route, which remembers that route's tools and system prompts."""
    return MarkDepths(functools.partial(_TOKENIZERS[api], serving))


@uses(AnthropicServing, "_convert_to_chat_completion_request")
def _as_chat(serving: AnthropicServing, body: Json) -> ChatCompletionRequest:
    """Convert a body of Anthropic's API as its route does."""
    return serving._convert_to_chat_completion_request(AnthropicMessagesRequest(**body))


def _messages(serving: AnthropicServing, body: Json) -> Sequence[int]:
    return tokens_of(serving.openai_serving_chat, _as_chat(serving, body))


def _chat(serving: OpenAIServingChat, body: Json) -> Sequence[int]:
    return tokens_of(serving, ChatCompletionRequest(**body))


@uses(OpenAIServingResponses, "_make_request")
def _responses(serving: OpenAIServingResponses, body: Json) -> Sequence[int]:
    """Tokenize a body of the Responses API as its route does, to find a mark's depth."""
    items = [
        _renamed(item, "content", "output") if item.get("type", "").endswith("_output") else item
        for item in body["messages"]
    ]
    request, tokenizer = ResponsesRequest(**body, input=items), serving.tokenizer_manager.tokenizer
    # The method awaits nothing, and this thread has no loop.
    _, (prompt,), _, _ = asyncio.run(serving._make_request(request, None, tokenizer))
    return _ids(serving, prompt)


_TOKENIZERS: dict[Api, Callable[..., Sequence[int]]] = {
    Api.MESSAGES: _messages,
    Api.CHAT: _chat,
    Api.RESPONSES: _responses,
}


@uses(OpenAIServingChat, "_convert_to_internal_request")
def tokens_of(serving: OpenAIServingChat, request: ChatCompletionRequest) -> Sequence[int]:
    """Tokenize a chat as its route does."""
    internal, _ = serving._convert_to_internal_request(request)
    return _ids(serving, internal.input_ids or internal.text)


def _ids(serving: OpenAIServingChat, prompt: Any) -> Sequence[int]:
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
