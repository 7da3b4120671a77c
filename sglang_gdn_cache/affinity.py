"""Which data-parallel rank has served a prompt's conversation.

Each prompt leaves landmarks near its end, which name its rank. A later prompt follows the deepest
one that it passes, unless so many others have parted there that this is the end of a system prompt.
"""

from array import array
from collections import deque
from collections.abc import Mapping

from msgspec import Struct

from sglang_gdn_cache.core.landmarks import Landmarks
from sglang_gdn_cache.core.prefix import Namespace, fingerprint
from sglang_gdn_cache.core.reporting.reasons import INCIDENTAL_TOKENS

_BLOCK = 64
_NOTED_BLOCKS = 64
# A template may rewrite the opening of the reply that a prompt asks for.
_REPLY_OPENING = 4
# How many prompts follow a landmark: at a prompt's end the next turn and its edits, elsewhere one.
_FOLLOWERS_AT_AN_END, _FOLLOWERS = 3, 1
_SPARE_REQUESTS = 8
_RECENT_REQUESTS = 256


def is_overloaded(requests: int, idlest: int) -> bool:
    """Whether a rank has so many more requests than the idlest that a miss there is better."""
    return requests >= 2 * idlest + _SPARE_REQUESTS


class _Holder(Struct, gc=False):
    rank: int
    is_end: bool = False
    followers: int = 0


class Conversations:
    """The controller's own index of earlier prompts, since each scheduler has another process."""

    def __init__(self, tail_tokens: int, capacity: int = 1 << 18) -> None:
        self._tail_tokens = tail_tokens
        self.landmarks: Landmarks[_Holder] = Landmarks(capacity)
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
        passed = self.landmarks.passed(prompt.key, prompt.length, most=1)
        if not passed or passed[0].depth < INCIDENTAL_TOKENS or (holder := passed[0].owner) is None:
            return None
        if passed[0].depth == prompt.length and holder.is_end:
            return holder.rank  # The same prompt again.
        holder.followers += 1
        limit = _FOLLOWERS_AT_AN_END if holder.is_end else _FOLLOWERS
        return holder.rank if holder.followers <= limit else None

    def _note_prefixes(self, prompt: "_Prompt", rank: int) -> None:
        for start in prompt.starts[-_NOTED_BLOCKS:]:
            self._note(prompt, start, rank)
        for back in self._tail_tokens, _REPLY_OPENING, 0:
            # After a short question, the tail begins inside the system prompt.
            self._note(prompt, max(prompt.length - back, 0), rank).is_end |= back <= _REPLY_OPENING

    def _note(self, prompt: "_Prompt", depth: int, rank: int) -> _Holder:
        landmark = self.landmarks.note(prompt.key, depth)
        holder = landmark.owner = landmark.owner or _Holder(rank)
        holder.rank = rank
        return holder


class _Prompt:
    """Names a prefix by all its tokens, or prompts of one length and ending would share a rank."""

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
