"""Drops the billing block, with which Anthropic's command-line client opens its system prompt.

The block changes on each call, so all that follows it would miss. A gateway that translates the
request to another API keeps it as a text part, or joins the parts with a newline or with nothing.
"""

import re
from collections.abc import Iterator

from sglang_gdn_cache.engine.frontend import Json

_BLOCK = re.compile(
    r"""
    x-anthropic-billing-header:
    (?:
        (?:[ ](?:cch|cc_\w+)=[^\s;]*;)++ (?:(?:\r?\n)+|\Z)
        # Where text follows with no break, only the block in full tells the two apart.
        | [ ]cc_version=[^\s;]+; (?:[ ](?:cch|cc_\w+)=[^\s;]*;)++ (?=\S)
    )
    """,
    re.VERBOSE | re.ASCII,
)
_SYSTEM_ROLES = ("system", "developer")


def drop_block(body: Json, skips_empty_parts: bool) -> None:
    """Edit `body`, which is not validated yet and may have any shape.

    An emptied part stays if the route `skips_empty_parts`, so that later ones keep their numbers.
    """
    for holder, key in _system_prompts(body):
        _drop(holder, key)
        for part in _objects(holder.get(key)):
            if _drop(part, "text") and not part["text"] and not skips_empty_parts:
                holder[key] = [other for other in holder[key] if other is not part] or ""


def _drop(holder: Json, key: str) -> bool:
    text = holder.get(key)
    if isinstance(text, str) and (block := _BLOCK.match(text)):
        holder[key] = text[block.end() :]
        return True
    return False


def _system_prompts(body: Json) -> Iterator[tuple[Json, str]]:
    yield from ((body, key) for key in ("system", "instructions"))
    for message in _objects(body.get("messages")) + _objects(body.get("input")):
        if message.get("role") in _SYSTEM_ROLES:
            yield message, "content"


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
