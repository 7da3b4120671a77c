"""Which data-parallel rank has served a prompt's conversation.

Each prompt leaves marks near its end, which name its rank. A later prompt follows the deepest mark
that it contains, unless so many others have parted there that it is the end of a system prompt.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping

from msgspec import Struct

from sglang_gdn_cache.core.prefix import Namespace, fingerprint
from sglang_gdn_cache.core.reporting.reasons import INCIDENTAL_TOKENS

_BLOCK = 64
_MARKED_BLOCKS = 64
# A template may rewrite the opening of the reply that a prompt asks for.
_REPLY_OPENING = 4
# How many prompts follow a mark: at a prompt's end the next turn and its edits, elsewhere one.
_FOLLOWERS_AT_AN_END, _FOLLOWERS = 3, 1
_SPARE_REQUESTS = 8
_RECENT_REQUESTS = 256


def is_overloaded(requests: int, idlest: int) -> bool:
    """Whether a rank has so many more requests than the idlest that a miss there is better."""
    return requests >= 2 * idlest + _SPARE_REQUESTS


class _Mark(Struct, gc=False):
    rank: int
    is_end: bool = False
    followers: int = 0
    offsets: int = 0
    """At a block's start: a bit for each offset into the block at which there is a mark."""


class Conversations:
    """It keeps digests alone, `capacity` at most, and forgets the oldest first."""

    def __init__(self, tail_tokens: int, capacity: int = 1 << 18) -> None:
        self._tail_tokens, self._capacity = tail_tokens, capacity
        self.marks: OrderedDict[int, _Mark] = OrderedDict()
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
        self._leave_marks(prompt, rank)
        return rank

    def _holder(self, prompt: "_Prompt") -> int | None:
        depth, mark = next(self._marks_in(prompt), (0, None))
        if mark is None or depth < INCIDENTAL_TOKENS:
            return None
        if depth == prompt.length and mark.is_end:
            return mark.rank  # The same prompt again.
        mark.followers += 1
        limit = _FOLLOWERS_AT_AN_END if mark.is_end else _FOLLOWERS
        return mark.rank if mark.followers <= limit else None

    def _marks_in(self, prompt: "_Prompt") -> Iterator[tuple[int, _Mark]]:
        """The deepest first."""
        for start in reversed(prompt.starts):
            if (block := self.marks.get(prompt.key(start))) is not None:
                for depth in range(min(start + _BLOCK - 1, prompt.length), start, -1):
                    is_marked = block.offsets >> depth - start & 1
                    if is_marked and (mark := self.marks.get(prompt.key(depth))) is not None:
                        yield depth, mark
                yield start, block

    def _leave_marks(self, prompt: "_Prompt", rank: int) -> None:
        for start in prompt.starts[-_MARKED_BLOCKS:]:
            self._mark(prompt.key(start), rank)
        for back in self._tail_tokens, _REPLY_OPENING, 0:
            depth = max(prompt.length - back, 0)
            offset = depth % _BLOCK
            # After a short question, the tail begins inside the system prompt.
            self._mark(prompt.key(depth), rank).is_end |= back <= _REPLY_OPENING
            self._mark(prompt.key(depth - offset), rank).offsets |= 1 << offset
        while len(self.marks) > self._capacity:
            self.marks.popitem(last=False)

    def _mark(self, key: int, rank: int) -> _Mark:
        mark = self.marks.setdefault(key, _Mark(rank))
        self.marks.move_to_end(key)
        mark.rank = rank
        return mark


class _Prompt:
    def __init__(self, tokens: array, namespace: Namespace) -> None:
        self._tokens, self._tenant, self.length = tokens, hash(namespace), len(tokens)
        self.starts = range(0, self.length + 1, _BLOCK)
        self._digests = [0]
        for end in self.starts[1:]:
            self._digests.append(fingerprint(tokens, end - _BLOCK, end, self._digests[-1]))

    def key(self, depth: int) -> int:
        """Names the tenant's first `depth` tokens."""
        block, offset = divmod(depth, _BLOCK)
        digest = fingerprint(self._tokens, depth - offset, depth, self._digests[block])
        return hash((self._tenant, digest))


def _has_room(rank: int, loads: Mapping[int, int]) -> bool:
    return rank in loads and not is_overloaded(loads[rank], min(loads.values()))
