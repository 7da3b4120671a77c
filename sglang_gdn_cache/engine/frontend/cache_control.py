"""Finds and checks the `cache_control` marks of an Anthropic request.

They are read from the JSON body, because SGLang's models drop most of them.
"""

import reprlib
from collections.abc import Iterator
from typing import Any

from sglang_gdn_cache.engine.frontend.hints import MAX_HINTS

Json = dict[str, Any]
Path = tuple[str | int, ...]
"""The keys from a body to a tool or block, such as `("messages", 2, "content", 0)`."""

_TTLS = (None, "5m", "1h")
_THINKING = ("thinking", "redacted_thinking")


def find_marks(body: Json) -> list[Path]:
    """The marked tools and blocks. Raises a `ValueError` that names a bad mark.

    `body` has passed SGLang's validation, so its shape is otherwise right.
    """
    marks = []
    for path, block in _blocks(body):
        if block.get("cache_control") is not None:
            _check((*path, "cache_control"), block["cache_control"])
            if block.get("type") in _THINKING:
                raise ValueError(f"{dotted(path)}.cache_control: a thinking block takes no mark")
            marks.append(path)
    if body.get("cache_control") is not None:
        _check(("cache_control",), body["cache_control"])
        marks += [path for path in _last_block(body) if path not in marks]
    if len(marks) > MAX_HINTS:
        raise ValueError(
            f"{dotted(marks[MAX_HINTS])}.cache_control: a request may have at most "
            f"{MAX_HINTS} marks; got {len(marks)}"
        )
    return marks


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _check(path: Path, control: object) -> None:
    if not isinstance(control, dict) or control.get("type") != "ephemeral":
        raise ValueError(
            f'{dotted(path)} must be {{"type": "ephemeral"}}; got {reprlib.repr(control)}'
        )
    if control.get("ttl") not in _TTLS:
        raise ValueError(
            f'{dotted(path)}.ttl must be "5m" or "1h"; got {reprlib.repr(control["ttl"])}'
        )


def _blocks(body: Json) -> Iterator[tuple[Path, Json]]:
    yield from _listed(("tools",), body.get("tools"))
    yield from _listed(("system",), body.get("system"))
    for i, message in enumerate(body["messages"]):
        yield from _listed(("messages", i, "content"), message["content"])


def _listed(path: Path, blocks: object) -> Iterator[tuple[Path, Json]]:
    for i, block in enumerate(blocks if isinstance(blocks, list) else []):
        if block.get("type") == "tool_result":
            yield from _listed((*path, i, "content"), block.get("content"))
        yield (*path, i), block


def _last_block(body: Json) -> list[Path]:
    """What a mark on the request itself stands for. A string counts as one text block."""
    for i, message in reversed(list(enumerate(body["messages"]))):
        if content := message["content"]:
            return [("messages", i, "content", 0 if isinstance(content, str) else len(content) - 1)]
    return []
