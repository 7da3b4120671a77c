"""Gives an Anthropic request's `cache_control` marks to the cache as hints."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest

from sglang_gdn_cache.engine.frontend.cache_control import Json, Path, dotted, find_marks
from sglang_gdn_cache.engine.frontend.hints import FIELD
from sglang_gdn_cache.engine.frontend.mark_depths import MarkDepths, Tokenize
from sglang_gdn_cache.engine.launch import settings

logger = logging.getLogger(__name__)

Convert = Callable[..., tuple[Any, Any]]

# One for each route, so that it remembers that route's tools and system prompts.
_depths = functools.cache(MarkDepths)


def add_hints(original: Convert, chat: Any, request: Any, raw_request: Any = None) -> Any:
    internal, converted = original(chat, request, raw_request)
    if raw_request is not None and request._is_anthropic_messages and settings.enabled():
        # The route has parsed the body already, and this method cannot await it.
        body = raw_request._json
        apply_marks(body, internal, _tokenizer(original, raw_request.app.state.anthropic_serving))
    return internal, converted


def apply_marks(body: Json, internal: Any, tokenize: Tokenize) -> None:
    """Add the marks of `body` to `internal`, the request that the route has built from it."""
    if marks := find_marks(body):
        hints = _place(_depths(tokenize), body, marks)
        params = internal.sampling_params
        params["custom_params"] = (params.get("custom_params") or {}) | {FIELD: hints}


def _place(depths: MarkDepths, body: Json, marks: list[Path]) -> list[int]:
    try:
        hints = depths.hints(body, marks)
    # A template may refuse a shortened chat. The request itself is sound, and is served.
    except Exception as error:
        logger.warning("No checkpoints for a request's cache_control marks: %r", error)
        return []
    for mark, hint in zip(marks, hints, strict=True):
        if hint is None:
            logger.info("No checkpoint for %s.cache_control: its depth is unknown", dotted(mark))
    return [hint for hint in hints if hint is not None]


@functools.cache
def _tokenizer(convert: Convert, anthropic: Any) -> Tokenize:
    """Tokenizes a body just as the route does."""
    chat = anthropic.openai_serving_chat

    def tokenize(body: Json) -> Sequence[int]:
        request = anthropic._convert_to_chat_completion_request(AnthropicMessagesRequest(**body))
        internal, _ = convert(chat, request)
        ids: Sequence[int] = internal.input_ids or chat.tokenizer_manager.tokenizer.encode(
            internal.text
        )
        return ids

    return tokenize
