"""Naming and comparing token prefixes.

These serve decisions that are free to be wrong: skips, waits and explanations. Only the
tree decides a hit.
"""

from typing import Any, NamedTuple

import numpy as np
import xxhash

Namespace = tuple[str | None, str | None]


class Prefix(NamedTuple):
    namespace: Namespace
    depth: int
    digest: int


def namespace_of(req: Any) -> Namespace:
    """What keeps equal tokens apart in the tree: the LoRA id (in the extra key) and the salt."""
    return req.extra_key, req.cache_salt


def prefix_of(req: Any, depth: int) -> Prefix:
    with memoryview(req.full_untruncated_fill_ids) as tokens, tokens[:depth] as head:
        return Prefix(namespace_of(req), depth, xxhash.xxh3_64_intdigest(head))


def common_length(first: Any, second: Any, known: int) -> int:
    """How many leading tokens two requests share; 0 unless that is at least `known`."""
    a, b = first.full_untruncated_fill_ids, second.full_untruncated_fill_ids
    length = min(len(a), len(b))
    probe = slice(max(known - 8, 0), known)
    if length < known or a[probe] != b[probe] or namespace_of(first) != namespace_of(second):
        return 0
    differs = np.frombuffer(a, np.int64, length) != np.frombuffer(b, np.int64, length)
    shared = int(differs.argmax()) if differs.any() else length
    return shared if shared >= known else 0
