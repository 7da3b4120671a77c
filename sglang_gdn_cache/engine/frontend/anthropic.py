"""Gives an Anthropic request's `cache_control` marks to the cache as hints."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest

from sglang_gdn_cache.engine import settings
from sglang_gdn_cache.engine.frontend.cache_control import Json, Path, dotted, find_marks
from sglang_gdn_cache.engine.frontend.hints import FIELD
from sglang_gdn_cache.engine.frontend.mark_depths import MarkDepths

logger = logging.getLogger(__name__)

Convert = Callable[..., tuple[Any, Any]]


def add_hints(original: Convert, chat: Any, request: Any, raw_request: Any = None) -> Any:
    if raw_request is None or not request._is_anthropic_messages or not settings.enabled():
        return original(chat, request, raw_request)
    # The route has parsed the body already, and this method cannot await it.
    body = raw_request._json
    marks = find_marks(body)
    internal, request = original(chat, request, raw_request)
    if marks:
        hints = _place(_depths(original, raw_request.app.state.anthropic_serving), body, marks)
        params = internal.sampling_params
        params["custom_params"] = (params.get("custom_params") or {}) | {FIELD: hints}
    return internal, request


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


def _depths(convert: Convert, anthropic: Any) -> MarkDepths:
    """The route's one `MarkDepths`, which tokenizes a body just as the route does."""
    chat = anthropic.openai_serving_chat

    def tokenize(body: Json) -> Sequence[int]:
        request = anthropic._convert_to_chat_completion_request(AnthropicMessagesRequest(**body))
        internal, _ = convert(chat, request)
        ids: Sequence[int] = internal.input_ids or chat.tokenizer_manager.tokenizer.encode(
            internal.text
        )
        return ids

    if not hasattr(anthropic, "gdn_mark_depths"):
        anthropic.gdn_mark_depths = MarkDepths(tokenize)
    depths: MarkDepths = anthropic.gdn_mark_depths
    return depths
