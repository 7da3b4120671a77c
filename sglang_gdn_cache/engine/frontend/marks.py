"""Finds the marks with which a chat request names a prefix to keep.

They are read from the JSON body, because SGLang's models drop most of them. So a caching field
may hold any value, and one that its API does not define is read as the nearest that makes sense.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sglang_gdn_cache.core import PLAIN_TTL
from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.adjustments import Adjustments, Field

Path = tuple[str | int, ...]
"""The keys from a body to a tool or block, such as `("messages", 2, "content", 0)`."""

HOUR = 3600
_DAY = 24 * HOUR
_ANTHROPIC_TTLS = {"5m": 300, "1h": HOUR}
_OPENAI_TTLS = {"30m": 1800, "12h": 12 * HOUR}
_RETENTIONS = {"in_memory": 0, "in-memory": 0, "24h": _DAY}
_DURATION = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([smhd]?)\s*", re.IGNORECASE | re.ASCII)
_UNITS = {"": 1, "s": 1, "m": 60, "h": HOUR, "d": _DAY}
_THINKING = ("thinking", "redacted_thinking")


class Mark(NamedTuple):
    path: Path
    ttl: int
    """The lifetime in seconds."""


class Options(NamedTuple):
    """OpenAI's `prompt_cache_options`."""

    ttl: int = 0
    """The lifetime in seconds, or 0 if none is given."""
    is_explicit: bool = False
    prewarm: bool = False


def anthropic_marks(body: Json, adjusted: Adjustments) -> list[Mark]:
    """The marks of a body in Anthropic's API, in the order of the body."""
    marks = []
    for path, block in _blocks(body, "messages"):
        if ttl := _cache_control(path, block, adjusted):
            if block.get("type") in _THINKING:
                leave_out(path, "a thinking block takes none", adjusted)
            else:
                marks.append(Mark(path, ttl))
    return _with_last_block(marks, body, "messages", _cache_control((), body, adjusted))


def openai_marks(body: Json, key: str, options: Options, adjusted: Adjustments) -> list[Mark]:
    """The marks of a body in one of OpenAI's APIs, whose chat is under `key`, in order."""
    marks = []
    for path, block in _blocks(body, key, whole_messages=True):
        explicit = _breakpoint(path, block, options.ttl or _OPENAI_TTLS["30m"], adjusted)
        if ttl := max(explicit, _cache_control(path, block, adjusted)):
            marks.append(Mark(path, ttl))
    field = Field.PROMPT_CACHE_RETENTION
    retention = _seconds((field,), body, _RETENTIONS, field, adjusted)
    implicit = 0 if options.is_explicit else options.ttl
    ttl = max(retention, implicit, _cache_control((), body, adjusted))
    return _with_last_block(marks, body, key, ttl)


def cache_options(body: Json, adjusted: Adjustments) -> Options:
    field = Field.PROMPT_CACHE_OPTIONS
    given = body.get(field)
    if not isinstance(given, dict):
        if given is not None:
            adjusted.add(field, _odd((field,), given, "an object", "ignored"))
        return Options()
    mode, prewarm = given.get("mode"), given.get("prewarm")
    if mode not in (None, "implicit", "explicit"):
        adjusted.add(field, _odd((field, "mode"), mode, "implicit or explicit", "ignored"))
    if not isinstance(prewarm, bool | None):
        adjusted.add(field, _odd((field, "prewarm"), prewarm, "true or false", "ignored"))
    ttl = _seconds((field, "ttl"), given, _OPENAI_TTLS, field, adjusted)
    return Options(ttl, mode == "explicit", prewarm is True)


def leave_out(path: Path, why: str, adjusted: Adjustments) -> None:
    adjusted.add(Field.MARK, f"The mark on {dotted(path)} is left out: {why}.")


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _cache_control(path: Path, block: Json, adjusted: Adjustments) -> int:
    """The ttl that `block` asks for with this field, or 0."""
    field = Field.CACHE_CONTROL
    if (control := _mark(path, block, field, ("type", "ephemeral"), adjusted)) is None:
        return 0
    return _seconds((*path, field, "ttl"), control, _ANTHROPIC_TTLS, field, adjusted) or PLAIN_TTL


def _breakpoint(path: Path, block: Json, inherited: int, adjusted: Adjustments) -> int:
    field = Field.PROMPT_CACHE_BREAKPOINT
    if (explicit := _mark(path, block, field, ("mode", "explicit"), adjusted)) is None:
        return 0
    return _seconds((*path, field, "ttl"), explicit, _OPENAI_TTLS, field, adjusted) or inherited


def _mark(
    path: Path, block: Json, field: Field, required: tuple[str, str], adjusted: Adjustments
) -> Json | None:
    """The mark that `field` puts on `block`. Any object is one, and so is any other true value."""
    value, (key, kind) = block.get(field), required
    if value is None or (isinstance(value, dict) and value.get(key) == kind):
        return value
    mark = value if isinstance(value, dict) else {} if value else None
    outcome = "ignored" if mark is None else "read as a mark"
    adjusted.add(field, _odd((*path, field), value, f'{{"{key}": "{kind}"}}', outcome))
    return mark


def _seconds(
    path: Path, holder: Json, defined: Mapping[str, int], field: Field, adjusted: Adjustments
) -> int:
    """The lifetime at the last key of `path`, or 0 if there is none to be read."""
    value = holder.get(str(path[-1]))
    if value is None:
        return 0
    if isinstance(value, str) and value in defined:
        return defined[value]
    seconds = 0
    if isinstance(value, str | int | float) and (found := _DURATION.fullmatch(str(value))):
        seconds = round(min(float(found[1]) * _UNITS[found[2].lower()], _DAY))
    outcome = f"read as {seconds} seconds" if seconds else "ignored"
    adjusted.add(field, _odd(path, value, " or ".join(defined), outcome))
    return seconds


def _odd(path: Path, value: object, expected: str, outcome: str) -> str:
    shown = reprlib.repr(value)[:60]
    return f"{dotted(path)} is {shown}, not {expected}; it is {outcome}."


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
    """Add a mark on the last block for a `ttl` on the request itself, and merge duplicates."""
    for i, message in reversed(list(enumerate(_messages(body, key) if ttl else []))):
        if message.get(name := content_key(message)):
            marks = [*marks, Mark((key, i, name, _last_index(message)), ttl)]
            break
    longest: dict[Path, int] = {}
    for mark in marks:
        longest[mark.path] = max(mark.ttl, longest.get(mark.path, 0))
    return [Mark(*pair) for pair in longest.items()]


def _messages(body: Json, key: str) -> list[Json]:
    messages = body.get(key) or []
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def content_key(message: Json) -> str:
    """The key of a message's content. The Responses API keeps a tool's result under another."""
    return "output" if "output" in message and "role" not in message else "content"


def _last_index(message: Json) -> int:
    """The index of a message's last block. A string counts as one block."""
    content = message.get(content_key(message))
    return len(content) - 1 if isinstance(content, list) and content else 0
