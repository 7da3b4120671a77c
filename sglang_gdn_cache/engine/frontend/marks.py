"""Finds and checks the marks with which a chat request names a prefix to keep.

They are read from the JSON body, because SGLang's models drop most of them. The body has
passed SGLang's validation, so its shape is otherwise right.
"""

import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sglang_gdn_cache.core.favours import PLAIN_TTL
from sglang_gdn_cache.engine.frontend.hints import MAX_HINTS
from sglang_gdn_cache.engine.seams.client_shapes import Json as Json

Path = tuple[str | int, ...]
"""The keys from a body to a tool or block, such as `("messages", 2, "content", 0)`."""

_HOUR = 3600
_ANTHROPIC_TTLS = {"5m": 300, "1h": _HOUR}
_OPENAI_TTLS = {"30m": 1800, "12h": 12 * _HOUR}
_RETENTIONS = {"in_memory": 0, "in-memory": 0, "24h": 24 * _HOUR}
_THINKING = ("thinking", "redacted_thinking")


class Mark(NamedTuple):
    path: Path
    ttl: int
    """In seconds."""


def anthropic_marks(body: Json) -> list[Mark]:
    """In the order of the body. Raises a `ValueError` that names a bad mark."""
    marks = []
    for path, block in _blocks(body, "messages"):
        if ttl := _cache_control(path, block):
            if block.get("type") in _THINKING:
                raise ValueError(f"{dotted(path)}.cache_control: a thinking block takes no mark")
            marks.append(Mark(path, ttl))
    marks = _with_last_block(marks, body, "messages", _cache_control((), body))
    if len(marks) > MAX_HINTS:
        raise ValueError(
            f"{dotted(marks[MAX_HINTS].path)}.cache_control: a request may have at most "
            f"{MAX_HINTS} marks; got {len(marks)}"
        )
    return marks


def openai_marks(body: Json, key: str) -> list[Mark]:
    """The latest marks of a request whose chat is under `key`, as OpenAI writes only those."""
    options = cache_options(body)
    inherited = _choice(("prompt_cache_options", "ttl"), options, _OPENAI_TTLS) or 1800
    marks = [
        Mark(path, ttl)
        for path, block in _blocks(body, key, whole_messages=True)
        if (ttl := max(_cache_control(path, block), _breakpoint(path, block, inherited)))
    ]
    retention = _choice(("prompt_cache_retention",), body, _RETENTIONS)
    marks = _with_last_block(marks, body, key, max(retention, _cache_control((), body)))
    return marks[-MAX_HINTS:]


def cache_options(body: Json) -> Json:
    """OpenAI's `prompt_cache_options`, checked."""
    options = body.get("prompt_cache_options")
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise ValueError(f"prompt_cache_options must be an object; got {reprlib.repr(options)}")
    _choice(("prompt_cache_options", "mode"), options, {"implicit": 0, "explicit": 0})
    if not isinstance(prewarm := options.get("prewarm"), bool | None):
        raise ValueError(
            f"prompt_cache_options.prewarm must be true or false; got {reprlib.repr(prewarm)}"
        )
    return options


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _cache_control(path: Path, block: Json) -> int:
    """The ttl that `block` asks for with this field, or 0."""
    path = (*path, "cache_control")
    control = _field(path, block, "type", "ephemeral")
    return (_choice((*path, "ttl"), control, _ANTHROPIC_TTLS) or PLAIN_TTL) if control else 0


def _breakpoint(path: Path, block: Json, inherited: int) -> int:
    path = (*path, "prompt_cache_breakpoint")
    point = _field(path, block, "mode", "explicit")
    return (_choice((*path, "ttl"), point, _OPENAI_TTLS) or inherited) if point else 0


def _field(path: Path, block: Json, key: str, required: str) -> Json:
    value = block.get(str(path[-1]))
    if value is not None and (not isinstance(value, dict) or value.get(key) != required):
        raise ValueError(
            f'{dotted(path)} must be {{"{key}": "{required}"}}; got {reprlib.repr(value)}'
        )
    return value or {}


def _choice(path: Path, holder: Json, choices: Mapping[str, int]) -> int:
    value = holder.get(str(path[-1]))
    if value is None:
        return 0
    if not isinstance(value, str) or value not in choices:
        allowed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{dotted(path)} must be {allowed}; got {reprlib.repr(value)}")
    return choices[value]


def _blocks(body: Json, key: str, whole_messages: bool = False) -> Iterator[tuple[Path, Json]]:
    yield from _listed(("tools",), body.get("tools"))
    if not whole_messages:
        yield from _listed(("system",), body.get("system"))
    for i, message in enumerate(_messages(body, key)):
        name = content_key(message)
        yield from _listed((key, i, name), message.get(name))
        if whole_messages:
            yield (key, i, name, _last_index(message)), message


def _listed(path: Path, blocks: object) -> Iterator[tuple[Path, Json]]:
    for i, block in enumerate(blocks if isinstance(blocks, list) else []):
        if isinstance(block, dict):
            if block.get("type") == "tool_result":
                yield from _listed((*path, i, "content"), block.get("content"))
            yield (*path, i), block


def _with_last_block(marks: list[Mark], body: Json, key: str, ttl: int) -> list[Mark]:
    """A mark on the request itself stands for its last block."""
    for i, message in reversed(list(enumerate(_messages(body, key) if ttl else []))):
        if message.get(name := content_key(message)):
            marks = [*marks, Mark((key, i, name, _last_index(message)), ttl)]
            break
    longest: dict[Path, int] = {}
    for mark in marks:
        longest[mark.path] = max(mark.ttl, longest.get(mark.path, 0))
    return [Mark(*pair) for pair in longest.items()]


def _messages(body: Json, key: str) -> list[Json]:
    messages = body[key]
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def content_key(message: Json) -> str:
    """The Responses API keeps a tool's result under another name."""
    return "output" if "output" in message and "role" not in message else "content"


def _last_index(message: Json) -> int:
    """A string counts as one text block."""
    content = message.get(content_key(message))
    return len(content) - 1 if isinstance(content, list) and content else 0
