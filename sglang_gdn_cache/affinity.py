"""Which data-parallel rank has served a prompt's conversation.

Each prompt leaves digests of its prefixes near its end, which name its rank. A later prompt follows
the deepest digest that it shares, unless so many others have parted there that this is the end of a
system prompt.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping

from msgspec import Struct

from sglang_gdn_cache.core.prefix import Namespace, fingerprint
from sglang_gdn_cache.core.reporting.reasons import INCIDENTAL_TOKENS

_BLOCK = 64
_NOTED_BLOCKS = 64
# A template may rewrite the opening of the reply that a prompt asks for.
_REPLY_OPENING = 4
# How many prompts follow a digest: at a prompt's end the next turn and its edits, elsewhere one.
_FOLLOWERS_AT_AN_END, _FOLLOWERS = 3, 1
_SPARE_REQUESTS = 8
_RECENT_REQUESTS = 256


def is_overloaded(requests: int, idlest: int) -> bool:
    """Whether a rank has so many more requests than the idlest that a miss there is better."""
    return requests >= 2 * idlest + _SPARE_REQUESTS


class _Digest(Struct, gc=False):
    rank: int
    is_end: bool = False
    followers: int = 0
    offsets: int = 0
    """At a block's start: a bit for each offset into the block at which there is a digest."""


class Conversations:
    """A table of at most `capacity` digests, which holds no tokens and forgets the oldest first."""

    def __init__(self, tail_tokens: int, capacity: int = 1 << 18) -> None:
        self._tail_tokens, self._capacity = tail_tokens, capacity
        self.digests: OrderedDict[int, _Digest] = OrderedDict()
        self._recent: deque[int] = deque(maxlen=_RECENT_REQUESTS)

    def route(
        self, tokens: array, namespace: Namespace, loads: Mapping[int, int], named: int | None
    ) -> int:
        """Choose among the ranks in `loads`, which has their requests, unless one is `named`."""
        prompt = _Prompt(tokens, namespace)
        rank = self._holder(prompt) if named is None else named
        if rank is None or (named is None and not _has_room(rank, loads)):
            rank = min(loads, key=lambda each: (loads[each], self._recent.count(each)))
        self._recent.append(rank)
        self._note_prefixes(prompt, rank)
        return rank

    def _holder(self, prompt: "_Prompt") -> int | None:
        depth, digest = next(self._digests_in(prompt), (0, None))
        if digest is None or depth < INCIDENTAL_TOKENS:
            return None
        if depth == prompt.length and digest.is_end:
            return digest.rank  # The same prompt again.
        digest.followers += 1
        limit = _FOLLOWERS_AT_AN_END if digest.is_end else _FOLLOWERS
        return digest.rank if digest.followers <= limit else None

    def _digests_in(self, prompt: "_Prompt") -> Iterator[tuple[int, _Digest]]:
        """Each known prefix of `prompt` with its depth, the deepest first."""
        for start in reversed(prompt.starts):
            if (block := self.digests.get(prompt.key(start))) is not None:
                for depth in range(min(start + _BLOCK - 1, prompt.length), start, -1):
                    is_noted = block.offsets >> depth - start & 1
                    if is_noted and (digest := self.digests.get(prompt.key(depth))) is not None:
                        yield depth, digest
                yield start, block

    def _note_prefixes(self, prompt: "_Prompt", rank: int) -> None:
        for start in prompt.starts[-_NOTED_BLOCKS:]:
            self._note(prompt.key(start), rank)
        for back in self._tail_tokens, _REPLY_OPENING, 0:
            depth = max(prompt.length - back, 0)
            offset = depth % _BLOCK
            # After a short question, the tail begins inside the system prompt.
            self._note(prompt.key(depth), rank).is_end |= back <= _REPLY_OPENING
            self._note(prompt.key(depth - offset), rank).offsets |= 1 << offset
        while len(self.digests) > self._capacity:
            self.digests.popitem(last=False)

    def _note(self, key: int, rank: int) -> _Digest:
        digest = self.digests.setdefault(key, _Digest(rank))
        self.digests.move_to_end(key)
        digest.rank = rank
        return digest


class _Prompt:
    def __init__(self, tokens: array, namespace: Namespace) -> None:
        self._tokens, self._tenant, self.length = tokens, hash(namespace), len(tokens)
        self.starts = range(0, self.length + 1, _BLOCK)
        self._digests = [0]
        for end in self.starts[1:]:
            self._digests.append(fingerprint(tokens, end - _BLOCK, end, self._digests[-1]))

    def key(self, depth: int) -> int:
        """Name the tenant's first `depth` tokens."""
        block, offset = divmod(depth, _BLOCK)
        digest = fingerprint(self._tokens, depth - offset, depth, self._digests[block])
        return hash((self._tenant, digest))


def _has_room(rank: int, loads: Mapping[int, int]) -> bool:
    return rank in loads and not is_overloaded(loads[rank], min(loads.values()))
