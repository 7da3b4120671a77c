"""Naming and comparing token prefixes.

These serve decisions that are free to be wrong: skips, waits, values and explanations. Only the
tree decides a hit.
"""

import hashlib
import zlib
from array import array

from msgspec import Struct

Namespace = tuple[str | None, str | None]
"""What keeps equal tokens apart in the tree: the LoRA id (in the extra key) and the salt."""

WINDOW = 64
"""How many tokens stand for a prefix where reading all of them would take too long."""
_LONGEST_NAME = 64


def short_name(text: str | None) -> str | None:
    """A stand-in of bounded size for a client's salt or key, which records may then keep."""
    if text is None or len(text) < _LONGEST_NAME:
        return text
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


class Prefix(Struct, frozen=True, gc=False):
    namespace: Namespace
    depth: int
    digest: int
    """The fingerprint of all of its tokens."""


def fingerprint(tokens: array, start: int, end: int, seed: int = 0) -> int:
    """Names `tokens[start:end]` and their place. The seed may be the name of those before them."""
    return end << 32 | zlib.crc32(tokens[start:end], seed)


def common_length(a: array, b: array, known: int) -> int:
    """How many leading tokens `a` and `b` share; 0 unless that is at least `known`."""
    probe = slice(max(known - 8, 0), known)
    low, high = 0, min(len(a), len(b))
    if high < known or a[probe] != b[probe]:
        return 0
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low if low >= known else 0
