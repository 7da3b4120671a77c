"""Finds a prompt that parts early from one that it otherwise repeats.

The tree sees only shared prefixes, so a timestamp at a prompt's start makes all the rest look
new. Here the rest is cut into passages at points that the tokens themselves choose, so that
equal text gives equal passages at any depth. Only digests of them are kept.
"""

import random
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

_SHORTEST, _LONGEST = 12, 52
"""A passage's length in tokens."""
_SHUFFLES = [bytes(random.Random(seed).sample(range(256), 256)) for seed in range(3)]
# Four depths for each doubling, at which two prompts' prefixes can be compared.
_RUNGS = [0, *(step << shift for shift in range(2, 30) for step in range(4, 8))]


class Repeat(NamedTuple):
    parted_at: int
    """How many leading tokens an earlier prompt had too."""
    tokens: int = 0
    """How many tokens past that point an earlier prompt had past it too. A lower bound."""


class _Passage(NamedTuple):
    end: int
    prefix: int
    """The digest of its prompt up to `end`."""
    ladder: "array[int]"
    """The digests of its prompt up to each rung."""


class Repeats:
    def __init__(
        self,
        in_reply: "Callable[[array[int], int], bool]" = lambda tokens, depth: False,
        passages: int = 1 << 16,
    ) -> None:
        """Remembers at least the latest `passages`, and at most twice as many.

        A prompt that parts `in_reply` goes on from that reply, or its template has rewritten it.
        """
        self._in_reply, self._capacity = in_reply, passages
        self.clear()

    def clear(self) -> None:
        self._recent: dict[int, _Passage] = {}
        self._older: dict[int, _Passage] = {}

    def observe(self, tokens: "array[int]", namespace: Hashable, known: int) -> Repeat:
        """Compare a prompt with those of its namespace, past its first `known` tokens."""
        if len(tokens) - known < 2 * _LONGEST:
            return Repeat(known)
        parted_at, repeated, found = known, 0, {}
        with memoryview(tokens) as view:
            ladder = _ladder(view)
            rung = bisect_right(_RUNGS, known) - 1
            prefix = zlib.crc32(view[_RUNGS[rung] : known], ladder[rung])
            for start, end in _passages(view, known):
                passage = view[start:end].tobytes()
                prefix = zlib.crc32(passage, prefix)
                key = hash((namespace, passage))
                found[key] = _Passage(end, prefix, ladder)
                earlier = self._recent.get(key) or self._older.get(key)
                if earlier is None or earlier.end <= known:
                    continue
                if earlier.prefix == prefix:
                    parted_at, repeated = end, 0
                elif earlier.ladder[rung] == ladder[rung]:
                    repeated += end - start
        self._recent.update(found)
        if len(self._recent) >= self._capacity:
            self._older, self._recent = self._recent, {}
        return Repeat(parted_at, 0 if repeated and self._in_reply(tokens, known) else repeated)


def _ladder(tokens: memoryview) -> "array[int]":
    ladder = array("I", [0])
    for rung in range(1, bisect_right(_RUNGS, len(tokens))):
        ladder.append(zlib.crc32(tokens[_RUNGS[rung - 1] : _RUNGS[rung]], ladder[-1]))
    return ladder


def _passages(tokens: memoryview, start: int) -> Iterator[tuple[int, int]]:
    """Each ends where a hash of three tokens is least, so that two prompts soon fall in step."""
    low = tokens[start:].tobytes()[:: tokens.itemsize]
    mixed = 0
    for shift, shuffle in enumerate(_SHUFFLES):
        mixed ^= int.from_bytes(low.translate(shuffle)) >> 8 * shift
    hashes = mixed.to_bytes(len(low))
    at = 0
    while at + _LONGEST <= len(hashes):
        window = hashes[at + _SHORTEST : at + _LONGEST]
        end = at + _SHORTEST + window.index(min(window))
        yield start + at, start + end
        at = end
