"""What differs on Anthropic's route: the billing block, `max_tokens: 0` and the usage."""

from collections.abc import Iterator

from sglang_gdn_cache.engine.frontend.marks import Json

_BILLING = "x-anthropic-billing-header:"


def drop_billing_header(body: Json) -> None:
    """Blank the line that changes on each call. SGLang leaves out a block with no text.

    `body` is not validated yet, so it may have any shape.
    """
    for holder, key in _system_texts(body):
        text = holder.get(key)
        if isinstance(text, str) and text.startswith(_BILLING):
            holder[key] = text.partition("\n")[2].lstrip("\n")


def take_zero_max_tokens(body: Json) -> bool:
    """Whether the request only warms the cache. If so, it is made to pass SGLang's validation."""
    warms = type(body.get("max_tokens")) is int and body["max_tokens"] == 0
    if warms:
        body["max_tokens"] = 1
    return warms


def count_creation(usage: Json, saved: int) -> None:
    """Move the tokens that went into a hint's checkpoint out of `input_tokens`.

    Clients add the three counts to get the prompt's length.
    """
    read = usage.setdefault("cache_read_input_tokens", 0)
    created = min(max(saved - read, 0), usage["input_tokens"])
    usage["cache_creation_input_tokens"] = created
    usage["input_tokens"] -= created


def _system_texts(body: Json) -> Iterator[tuple[Json, str]]:
    inline = [m for m in _objects(body.get("messages")) if m.get("role") == "system"]
    for holder, key in [(body, "system"), *((message, "content") for message in inline)]:
        yield holder, key
        yield from ((block, "text") for block in _objects(holder.get(key)))


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
