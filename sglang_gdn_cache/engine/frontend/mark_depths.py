"""Turns a mark into a hint, whatever the API and the chat template.

Two prompts are tokenized: one as sent, and one with the very end of the marked block altered.
The mark lies where they part. Only the side of the mark that is counted needs its full text,
so a long chat is not tokenized again: tools and system blocks are counted from the prompt's
start and remembered, and messages from its end.
"""

import copy
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from sglang_gdn_cache.engine.frontend.marks import Json, Path

Tokenize = Callable[[Json], Sequence[int]]

_REMEMBERED = 4096
_CLIPPED_CHARS = 64
# Text that a prompt is unlikely to go on with, and that no tokenizer drops.
_OTHER = "~^"
_QUESTION = {"role": "user", "content": "?"}
_PREAMBLE = ("tools", "tool_choice", "system", "instructions", "previous_response_id")
_RENDERED = (
    *_PREAMBLE,
    *("model", "output_config", "reasoning", "reasoning_effort", "chat_template_kwargs"),
    *("response_format", "text", "continue_final_message"),
)
_TEXTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "image_url", "input_image", "video_url", "audio_url", "input_audio")
_SYSTEM_ROLES = ("system", "developer")


class MarkDepths:
    def __init__(self, tokenize: Tokenize) -> None:
        self._tokenize = tokenize
        self._heads: OrderedDict[tuple[bytes, Path], int | None] = OrderedDict()
        self._lock = threading.Lock()

    def hints(self, body: Json, marks: Sequence[Path]) -> list[int | None]:
        """Each mark as an entry of `gdn_checkpoints`, or None where it cannot be placed."""
        request = _what_is_rendered(body)
        messages = body["messages"]
        opening = [_as_blocks(message) for message in takewhile(_is_system, messages)]
        if body.get("previous_response_id"):
            opening = []
        head = request | {"messages": [*opening, _QUESTION], "previous_response_id": None}
        # With the tenant in the key, a reply's timing tells nothing of another's prompts.
        tenant = [body.get(key) for key in ("cache_salt", "extra_key", "prompt_cache_key")]
        digest = hashlib.blake2b(json.dumps([tenant, head]).encode()).digest()
        head_ids = cache(lambda: self._tokenize(head))

        def in_head(mark: Path) -> int | None:
            key = digest, mark
            with self._lock:
                if key in self._heads:
                    self._heads.move_to_end(key)
                    return self._heads[key]
            depth = _parting(head_ids(), self._tokenize(_altered(head, mark)))
            with self._lock:
                self._heads[key] = depth
                if len(self._heads) > _REMEMBERED:
                    self._heads.popitem(last=False)
            return depth

        return [
            self._in_messages(request, messages, mark)
            if mark[0] == "messages" and int(mark[1]) >= len(opening)
            else in_head(mark)
            for mark in marks
        ]

    def _in_messages(self, request: Json, messages: list[Json], mark: Path) -> int | None:
        index, block = int(mark[1]), int(mark[3])
        marked = _as_blocks(messages[index])
        before = [messages[:index], marked["content"][: block + 1]]
        after = [marked["content"][block + 1 :], messages[index + 1 :]]
        if len(mark) > 4:
            after.append(marked["content"][block]["content"][int(mark[5]) + 1 :])
        request = request | {"messages": [*messages[:index], marked, *messages[index + 1 :]]}
        # An image's tokens are counted later, by the model's processor. And a route may move
        # a system message to the front.
        if not _has_image(after) and not _is_system(marked):
            return self._from_end(request, mark)
        if _has_image(before):
            return None
        return _parting(self._tokenize(request), self._tokenize(_altered(request, mark)))

    def _from_end(self, request: Json, mark: Path) -> int | None:
        messages, index, block = request["messages"], int(mark[1]), int(mark[3])
        # A question and the latest reply before the mark keep the chat well formed.
        start = next((i for i in range(index, 0, -1) if _is_reply(messages[i])), 0)
        lead = [_QUESTION] * bool(start) + _clipped(messages[start:index])
        content = messages[index]["content"]
        whole = block if len(mark) > 4 else block + 1
        marked = messages[index] | {"content": _clipped(content[:whole]) + content[whole:]}
        tail = {k: v for k, v in request.items() if k not in _PREAMBLE}
        tail["messages"] = [*lead, marked, *messages[index + 1 :]]
        sent = self._tokenize(tail)
        altered = _altered(tail, ("messages", len(lead), *mark[2:]))
        parting = _parting(sent, self._tokenize(altered))
        return None if parting is None else parting - len(sent)


def _what_is_rendered(body: Json) -> Json:
    request = {key: body[key] for key in _RENDERED if key in body} | {"max_tokens": 1}
    if isinstance(body.get("thinking"), dict) and "type" in body["thinking"]:
        request["thinking"] = {"type": body["thinking"]["type"]}
    return request


def _as_blocks(message: Json) -> Json:
    content = message.get("content") or ""
    if isinstance(content, str):
        kind = "input_text" if message.get("type") else "text"
        return message | {"content": [{"type": kind, "text": content}]}
    return message


def _is_system(message: Json) -> bool:
    return message.get("role") in _SYSTEM_ROLES


def _is_reply(message: Json) -> bool:
    return message.get("role") == "assistant" or message.get("type") == "function_call"


def _has_image(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_image, value))
    return isinstance(value, dict) and (
        value.get("type") in _MEDIA or _has_image(value.get("content"))
    )


def _clipped(value: Any) -> Any:
    """Messages or blocks with their shape kept, and only the end of each text."""
    if isinstance(value, str):
        return value[max(0, len(value.rstrip()) - _CLIPPED_CHARS) :]
    if isinstance(value, list):
        return [_clipped(item) for item in value]
    if isinstance(value, dict):
        return value | {k: _clipped(value[k]) for k in ("content", "text") if k in value}
    return value


def _altered(request: Json, mark: Path) -> Json:
    altered = copy.deepcopy(request)
    if mark[0] == "messages":
        # Later messages stay, as templates render a reply by what follows it.
        later = int(mark[1]) + 1
        altered["messages"][later:] = _clipped(altered["messages"][later:])
    blocks: Any = altered
    for key in mark[:-1]:
        blocks = blocks[key]
    index = int(mark[-1])
    if mark[0] == "tools":
        # SGLang renders no built-in tool, so its mark falls on the last tool that has a schema.
        schemas = [s for tool in blocks[: index + 1] if (s := _schema_of(tool)) is not None]
        for schema in schemas[-1:]:
            schema[_OTHER] = 0
    else:
        _alter_block(blocks, index)
    return altered


def _schema_of(tool: Json) -> Json | None:
    function = tool.get("function") or tool
    schema: Json | None = function.get("input_schema", function.get("parameters"))
    return schema


def _alter_block(blocks: list[Json], index: int) -> None:
    block = blocks[index]
    kind, content = block["type"], block.get("content")
    if kind in _TEXTS:
        block["text"] = _alter_text(block["text"])
    elif kind == "tool_use":
        block["input"] = block.get("input", {}) | {_OTHER: 0}
    elif kind == "tool_result" and isinstance(content, list) and content:
        _alter_block(content, len(content) - 1)
    elif kind == "tool_result":
        block["content"] = _alter_text(content or "")
    else:
        text = "input_text" if kind == "input_image" else "text"
        blocks.insert(index + 1, {"type": text, "text": _OTHER})


def _alter_text(text: str) -> str:
    # The last character goes, since its token may merge with whatever a later prompt puts next.
    return text.rstrip()[:-1] + _OTHER


def _parting(sent: Sequence[int], altered: Sequence[int]) -> int | None:
    length = min(len(sent), len(altered))
    differ = np.flatnonzero(np.not_equal(sent[:length], altered[:length]))
    return int(differ[0]) if len(differ) and differ[0] else None
