"""A conversation's tokens as the gate sees them, and whether several fit in the memory."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, pairwise

from msgspec import Struct

_FINEST_GRID = 64
_BLOCKS_IN_MEMORY = 8192


class Context(Struct, eq=False, gc=False):
    """One request, from its arrival until its conversation returns or is forgotten."""

    tokens: int
    arrived: float
    priority: int = 0
    """Higher is more urgent."""
    returning: bool = False
    """Whether the request continues an earlier context."""
    name: int | None = None
    """From the request's admission on, the landmark by which the next turn is known, if any."""
    sample: bytes = b""
    """The namespace, then the last token of each block, as int64. Empty after a flush."""
    prompt: int = 0
    """The fingerprint by which a retry of the request is known."""
    is_retry: bool = False
    """Whether the request repeats one that was held, and so has that one's time of arrival."""
    paused: float = 0.0
    """When the request was answered."""
    _blocks: bytes | None = None

    def forget_tokens(self) -> None:
        self.sample, self._blocks = b"", None

    def block_ids(self) -> bytes:
        """An id for the prefix up to each block. A collision only lets more requests in."""
        if self._blocks is None:
            ids = accumulate(array("q", self.sample), lambda *pair: hash(pair))
            self._blocks = array("q", ids)[1:].tobytes()
        return self._blocks


@dataclass(frozen=True)
class Capacity:
    tokens: int
    state_tokens: float = 0.0
    """What a state takes from `tokens`, where the two share one memory."""
    states: float = math.inf
    doubtful: int = 0
    """The part of `tokens` that may only hold copies, as with two tiers."""

    @property
    def grid(self) -> int:
        """The tokens in a block."""
        return max(_FINEST_GRID, self.tokens // _BLOCKS_IN_MEMORY)

    def fits(self, tokens: float, states: float) -> bool:
        return states <= self.states and tokens + states * self.state_tokens <= self.tokens

    def shared_tokens(self, contexts: Collection[Context]) -> int:
        """How many fewer tokens `contexts` take than the sum of their lengths."""
        ordered = sorted(context.block_ids() for context in contexts)
        return self.grid * sum(_common(*neighbours) for neighbours in pairwise(ordered))


def _common(left: bytes, right: bytes) -> int:
    one, other = memoryview(left).cast("q"), memoryview(right).cast("q")
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[at] != other[at])
