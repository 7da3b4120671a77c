"""Turns a mark into a hint, whatever the API and the chat template.

A mark lies where two prompts part: one as sent, and one with the very end of the marked block
altered. Tools and system blocks are counted from the prompt's start. The marks in messages cut the
prompt into spans, and the longest span is never tokenized: marks before it are counted from the
prompt's start, and marks after it from the end. Each other span is tokenized once and remembered.
"""

import copy
import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise, takewhile
from typing import Any

import meteorjson
import numpy as np

from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.marks import Path

Tokenize = Callable[[Json], Sequence[int]]
_Place = tuple[float, ...]
"""Sorts as the prompt does: the indices of a message, a block, and a part of a tool's result."""

_START: _Place = (-1,)
_END: _Place = (math.inf,)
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
        self._counts: OrderedDict[bytes, int | None] = OrderedDict()
        self._lock = threading.Lock()

    def hints(self, body: Json, marks: Sequence[Path], tenant: object = None) -> list[int | None]:
        """Each mark as an entry of `gdn_checkpoints`, or None where it cannot be placed."""
        marked = {mark[1] for mark in marks if mark[0] == "messages"}
        messages = [_as_blocks(m) if i in marked else m for i, m in enumerate(body["messages"])]
        request = _what_is_rendered(body) | {"messages": messages}
        opening = [] if body.get("previous_response_id") else [*takewhile(_is_system, messages)]
        head = request | {"messages": [*opening, _QUESTION], "previous_response_id": None}
        tokens = _once_each(self._tokenize)

        # A key has the tenant and all before the mark, so that a reply's timing tells no more
        # of other prompts than a hit would.
        def remembered(key: object, count: Callable[[], int | None]) -> int | None:
            return self._remembered(
                hashlib.blake2b(meteorjson.dumps([tenant, key])).digest(), count
            )

        def from_start(chat: Json, mark: Path, key: Json) -> int | None:
            return remembered(
                [key, mark], lambda: _parting(tokens(chat), tokens(_altered(chat, mark)))
            )

        found: dict[Path, int | None] = {}
        for mark in marks:
            if mark[0] != "messages" or int(mark[1]) < len(opening):
                found[mark] = from_start(head, mark, _through(head, mark))
            # A route may move a system message to the front.
            elif _is_system(messages[int(mark[1])]):
                is_known = not _count_images(_through(request, mark)["messages"])
                found[mark] = from_start(request, mark, request) if is_known else None
        if rest := sorted({*marks} - found.keys(), key=_place_of):
            found |= _Spans(request, tokens, remembered).hints(rest)
        return [found.get(mark) for mark in marks]

    def _remembered(self, key: bytes, count: Callable[[], int | None]) -> int | None:
        with self._lock:
            if key in self._counts:
                self._counts.move_to_end(key)
                return self._counts[key]
        counted = count()
        with self._lock:
            self._counts[key] = counted
            if len(self._counts) > _REMEMBERED:
                self._counts.popitem(last=False)
        return counted


class _Spans:
    """The spans of one request. None stands for the prompt's start or its end."""

    def __init__(
        self,
        request: Json,
        tokens: Tokenize,
        remembered: Callable[[object, Callable[[], int | None]], int | None],
    ) -> None:
        self._request, self._tokens, self._remembered = request, tokens, remembered
        self._messages: list[Json] = request["messages"]
        self._bare = {key: value for key, value in request.items() if key not in _PREAMBLE}

    def hints(self, marks: list[Path]) -> dict[Path, int | None]:
        """`marks` are in the prompt's order. Those that cannot be placed are left out."""
        skipped, spans = self._skipped(marks), list(pairwise([None, *marks, None]))
        found: dict[Path, int | None] = {}
        before = [(span[1], span) for span in spans[: skipped[0]]]
        after = [(span[0], span) for span in spans[: skipped[-1] : -1]]
        for sign, side in (1, before), (-1, after):
            total = 0
            for mark, span in side:
                if mark is None or (length := self._length(*span)) is None:
                    break
                total += sign * length
                found[mark] = total or None
        return found

    def _skipped(self, marks: list[Path]) -> list[int]:
        """The spans whose length cannot be known here, or else the longest."""
        prefixes = [{}, *(_through(self._request, mark) for mark in marks), self._request]
        # An image's tokens are counted later, by the model's processor.
        unknown = []
        if _count_images(self._messages):
            images = [_count_images(prefix.get("messages")) for prefix in prefixes]
            unknown = np.flatnonzero(np.diff(images)).tolist()
        if self._request.get("previous_response_id"):
            unknown = [0, *unknown]
        return unknown or [int(np.diff([len(meteorjson.dumps(p)) for p in prefixes]).argmax())]

    def _length(self, start: Path | None, end: Path | None) -> int | None:
        if end is None:
            return self._count(start, end)
        later = [m if _is_system(m) else _is_query(m) for m in self._later(end)]
        key = [_through(self._request, end), later, start, end]
        return self._remembered(key, lambda: self._count(start, end))

    def _count(self, start: Path | None, end: Path | None) -> int | None:
        """Tokenize the span in a short chat, and take off the context on either side of it."""
        first = (0, 0) if start is None else self._context(start)
        last = (0, 0) if end is None else self._context(end)
        if first is None or last is None:
            return None
        return len(self._tokens(self._chat(start, end))) - first[0] - last[1]

    def _context(self, mark: Path) -> tuple[int, int] | None:
        """The tokens that a short chat has before `mark`, and after it."""
        chat = self._chat(mark, mark)
        path = ("messages", len(self._lead(mark)), *mark[2:])
        sent = self._tokens(chat)
        parting = _parting(sent, self._tokens(_altered(chat, path)))
        return None if parting is None else (parting, len(sent) - parting)

    def _chat(self, start: Path | None, end: Path | None) -> Json:
        """The request with only the span from `start` to `end` in full."""
        low, high = _place_of(start) if start else _START, _place_of(end) if end else _END
        first, last = int(start[1]) if start else 0, int(end[1]) + 1 if end else None
        span = [
            _clipped_outside(message, index, low, high) if index in (low[0], high[0]) else message
            for index, message in enumerate(self._messages[first:last], first)
        ]
        messages = (self._lead(start) if start else []) + span + (self._later(end) if end else [])
        return (self._bare if start else self._request) | {"messages": messages}

    def _lead(self, mark: Path) -> list[Json]:
        """A question and the latest reply before `mark`, which keep a chat well formed."""
        index = int(mark[1])
        start = next((i for i in range(index, 0, -1) if _is_reply(self._messages[i])), 0)
        return [_QUESTION] * bool(start) + _clipped(self._messages[start:index])

    def _later(self, mark: Path) -> list[Json]:
        """The messages after `mark` that may change how those up to it are rendered.

        Templates render a reply by whether a query follows, and a route may move a system
        message to the front.
        """
        later = self._messages[int(mark[1]) + 1 :]
        closing = next((i for i, m in enumerate(later) if _is_query(m)), len(later) - 1)
        return [
            message if _is_system(message) else _clipped(message)
            for i, message in enumerate(later)
            if (i in (0, closing) or _is_system(message)) and not message.get("clear_at")
        ]


def _once_each(tokenize: Tokenize) -> Tokenize:
    of_text = cache(lambda text: tokenize(meteorjson.loads(text)))
    return lambda request: of_text(meteorjson.dumps(request))


def _place_of(mark: Path) -> _Place:
    return int(mark[1]), int(mark[3]), int(mark[5]) if len(mark) > 4 else math.inf


def _through(value: Any, mark: Path) -> Any:
    """A request without the messages and blocks that follow `mark`."""
    if not mark:
        return value
    key, inner = mark[0], _through(value[mark[0]], mark[1:])
    return [*value[:key], inner] if isinstance(key, int) else value | {key: inner}


def _clipped_outside(message: Json, index: int, low: _Place, high: _Place) -> Json:
    def kept(block: Json, *place: float) -> Json:
        if len(place) == 2 and isinstance(parts := block.get("content"), list):
            return block | {"content": [kept(part, *place, i) for i, part in enumerate(parts)]}
        return block if low < (*place, math.inf)[:3] <= high else _clipped(block)

    return message | {"content": [kept(b, index, i) for i, b in enumerate(message["content"])]}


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


def _is_query(message: Json) -> bool:
    content = message.get("content")
    is_result = isinstance(content, list) and all(b.get("type") == "tool_result" for b in content)
    return message.get("role") == "user" and not is_result


def _count_images(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_count_images, value))
    if isinstance(value, dict):
        return (value.get("type") in _MEDIA) + _count_images(value.get("content"))
    return 0


def _clipped(value: Any) -> Any:
    """Messages or blocks with their shape kept, and only the two ends of each text."""
    if isinstance(value, str):
        end = max(_CLIPPED_CHARS, len(value.rstrip()) - _CLIPPED_CHARS)
        return value[:_CLIPPED_CHARS] + value[end:]
    if isinstance(value, list):
        return [_clipped(item) for item in value]
    if isinstance(value, dict):
        return value | {k: _clipped(value[k]) for k in ("content", "text") if k in value}
    return value


def _altered(request: Json, mark: Path) -> Json:
    altered = copy.deepcopy(request)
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
