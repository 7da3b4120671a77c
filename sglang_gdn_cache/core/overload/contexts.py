"""A conversation's tokens as the gate sees them, and whether several fit in the memory."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

_FINEST_GRID = 64
_BLOCKS_IN_MEMORY = 8192


@dataclass(eq=False, slots=True)
class Context:
    """One request, from its arrival until its conversation returns or is forgotten."""

    tokens: int
    arrived: float
    priority: int = 0
    """Higher is more urgent."""
    name: int | None = None
    """The fingerprint by which the next turn is known. None for a short prompt."""
    returning: bool = False
    """Whether it continues an earlier context."""
    sample: array = field(default_factory=lambda: array("q"))
    """The namespace, then the last token of each block. Empty once the cache is flushed."""
    paused: float = 0.0
    """When it was answered."""
    _blocks: array | None = None

    def forget_tokens(self) -> None:
        self.sample, self._blocks = array("q"), None

    def block_ids(self) -> array:
        """Equal ids stand for a shared prefix. A collision only lets more requests in."""
        if self._blocks is None:
            self._blocks = array("q", accumulate(self.sample, lambda *pair: hash(pair)))[1:]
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
        """How much less these take than the sum of their lengths."""
        ordered = sorted(context.block_ids() for context in contexts)
        return self.grid * sum(_common(*neighbours) for neighbours in pairwise(ordered))


def _common(one: array, other: array) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[at] != other[at])
