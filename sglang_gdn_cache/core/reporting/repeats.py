"""Finds a prompt that parts early from one that it otherwise repeats.

The tree sees only shared prefixes, so a timestamp at a prompt's start makes all the rest look
new. Here the rest is cut into passages at points that the tokens themselves choose, so that
equal text gives equal passages at any depth. Only digests of them are kept, taken from each
token's lowest byte.
"""

import random
import re
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable
from itertools import accumulate, compress, repeat
from typing import NamedTuple

LEAST_REPEATED = 96
"""Less repetition than this, in tokens, is a template's boilerplate."""
_MOST_READ = 1 << 15
# Over one hash for each token: 12 of them, and on to the first small one, or to 64 in all.
_PASSAGE = re.compile(rb".{12}[\x10-\xff]{0,51}+.", re.DOTALL)
# The scheduler's time goes with the number of passages, so a long prompt's are ten times as long.
_LONG_PROMPT = 4096
_LONG_PASSAGE = re.compile(rb".{32}[^\0]{0,991}+.", re.DOTALL)
_SHUFFLES = [bytes(random.Random(seed).sample(range(256), 256)) for seed in range(3)]
# Four depths for each doubling, at which two prompts' prefixes can be compared.
_RUNGS = [0, *(step << shift for shift in range(2, 30) for step in range(4, 8))]
_SPANS = list(map(slice, _RUNGS, _RUNGS[1:]))


class Repeat(NamedTuple):
    parted_at: int
    """How many leading tokens an earlier prompt had too."""
    tokens: int = 0
    """How many tokens past that point an earlier prompt had past it too. A lower bound."""
    other_key: bool = False
    """Whether the prompt that had those leading tokens was kept apart by its key."""


_Passage = tuple[int, int, tuple[int, ...], int]
"""Its end, the digest of its prompt up to there, those up to each rung, and that of its key."""


InReply = Callable[[array, int], bool]
"""Says whether the first so many tokens of a prompt end inside one of the model's replies."""


class Repeats:
    def __init__(
        self,
        in_reply: InReply = lambda tokens, depth: False,
        passages: int = 1 << 15,
    ) -> None:
        """Remembers at least the latest `passages`, and at most twice as many.

        A prompt that parts `in_reply` goes on from that reply, or its template has rewritten it.
        """
        self._in_reply, self._capacity = in_reply, passages
        self.clear()

    def clear(self) -> None:
        self._recent: dict[int, _Passage] = {}
        self._older: dict[int, _Passage] = {}

    def observe(
        self, tokens: "array[int]", tenant: Hashable, known: int, key: Hashable = None
    ) -> Repeat:
        """Compare a stretch of a prompt, past its first `known` tokens, with its tenant's."""
        if len(tokens) - known < LEAST_REPEATED:
            return Repeat(known)
        # A prompt has hundreds of passages, so only those seen before are handled in Python.
        low = tokens.tobytes()[:: tokens.itemsize]
        ladder, rung, own_key = _ladder(low), bisect_right(_RUNGS, known) - 1, hash(key)
        pattern = _PASSAGE if len(tokens) < _LONG_PROMPT else _LONG_PASSAGE
        passages = pattern.findall(_hashes(low[known : known + _MOST_READ]))
        cuts = list(accumulate(map(len, passages), initial=known))
        prefixes = [zlib.crc32(low[_RUNGS[rung] : known], ladder[rung])]
        texts = map(low.__getitem__, map(slice, cuts, cuts[1:]))
        prefixes.extend(map(zlib.crc32, texts, prefixes))  # Each seeds the next.
        names = list(map(hash, zip(repeat(hash(tenant)), passages)))
        seen = list(map(self._recent.get, names, map(self._older.get, names)))
        parted_at, repeated, parted_key = known, 0, own_key
        for i, (end, prefix, its_ladder, its_key) in zip(
            compress(range(len(seen)), seen), filter(None, seen), strict=True
        ):
            if end > known and prefix == prefixes[i + 1]:
                parted_at, repeated, parted_key = end, 0, its_key
            elif end > known and its_key == own_key and its_ladder[rung] == ladder[rung]:
                repeated += len(passages[i])
        records = zip(cuts[1:], prefixes[1:], repeat(ladder), repeat(own_key))
        self._recent.update(zip(names, records, strict=True))
        if len(self._recent) >= self._capacity:
            self._older, self._recent = self._recent, {}
        if repeated and self._in_reply(tokens, known):
            repeated = 0
        return Repeat(parted_at, repeated, parted_key != own_key)


def _ladder(low: bytes) -> tuple[int, ...]:
    """A tuple, so that the collector of cycles soon stops visiting the passages that hold it."""
    ladder = [0]
    spans = map(low.__getitem__, _SPANS[: bisect_right(_RUNGS, len(low)) - 1])
    ladder.extend(map(zlib.crc32, spans, ladder))  # Each seeds the next.
    return tuple(ladder)


def _hashes(low: bytes) -> bytes:
    """A hash of every three tokens. Passages end at small ones, so two prompts fall in step."""
    mixed = 0
    for shift, shuffle in enumerate(_SHUFFLES):
        mixed ^= int.from_bytes(low.translate(shuffle)) >> 8 * shift
    return mixed.to_bytes(len(low))
