"""OpenAI's `prompt_cache_key`, which picks a data-parallel rank, and on request a cache."""

import contextlib
import hashlib
import json
import reprlib
import zlib
from collections import Counter
from collections.abc import Iterator

from sglang_gdn_cache.affinity import is_overloaded
from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.adjustments import Adjustments, Field


def key_of(body: Json, adjusted: Adjustments) -> str | None:
    key = body.get("prompt_cache_key")
    if isinstance(key, str | None):
        return key or None
    adjusted.add(
        Field.PROMPT_CACHE_KEY,
        f"prompt_cache_key is {reprlib.repr(key)}, not a string; its JSON text is the key.",
    )
    try:
        return json.dumps(key, sort_keys=True)
    except RecursionError:
        return reprlib.repr(key)


def separated(extra_key: str | list[str] | None, key: str) -> str | list[str]:
    """The `extra_key` that keeps a request apart from those with another `key`, or with none.

    The names of stored files depend on its every byte.
    """
    if isinstance(extra_key, list):
        return [str(separated(each, key)) for each in extra_key]
    return hashlib.blake2b(
        json.dumps([extra_key or None, key]).encode(), digest_size=16
    ).hexdigest()


class Affinity:
    """Sends a key to one rank, unless that would leave the other ranks idle."""

    def __init__(self) -> None:
        self._running: Counter[int] = Counter()

    @contextlib.contextmanager
    def rank_for(self, key: str, ranks: int) -> Iterator[int | None]:
        rank = zlib.crc32(json.dumps(key).encode()) % ranks
        idlest = min(self._running[each] for each in range(ranks))
        if is_overloaded(self._running[rank], idlest):
            yield None
            return
        self._running[rank] += 1
        try:
            yield rank
        finally:
            self._running[rank] -= 1
