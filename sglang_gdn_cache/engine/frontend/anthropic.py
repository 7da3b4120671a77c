"""What differs on Anthropic's route: `max_tokens: 0` and the usage."""

from collections.abc import Sequence

from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.hints import depth_of
from sglang_gdn_cache.engine.frontend.marks import HOUR


def take_zero_max_tokens(body: Json) -> bool:
    """Whether the request only warms the cache. If so, it is made to pass SGLang's validation."""
    warms = type(body.get("max_tokens")) is int and body["max_tokens"] == 0
    if warms:
        body["max_tokens"] = 1
    return warms


def count_creation(usage: Json, saved: int, hints: Sequence[tuple[int, int]]) -> None:
    """Move the tokens that went into a hint's checkpoint out of `input_tokens`.

    Clients add the three counts to get the prompt's length. `hints` has each mark's hint and ttl.
    """
    read = usage.setdefault("cache_read_input_tokens", 0)
    length = read + usage["input_tokens"]
    created = min(max(saved - read, 0), usage["input_tokens"])
    usage["cache_creation_input_tokens"] = created
    usage["input_tokens"] -= created
    if hints:
        lasting = (depth_of(hint, length) or 0 for hint, ttl in hints if ttl >= HOUR)
        for_an_hour = min(max(max(lasting, default=0) - read, 0), created)
        usage["cache_creation"] = {
            "ephemeral_5m_input_tokens": created - for_an_hour,
            "ephemeral_1h_input_tokens": for_an_hour,
        }
