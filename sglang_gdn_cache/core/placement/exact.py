"""Where checkpoints go: pure functions of a prompt's lengths.

A forward can leave a *snapshot* at any depth inside it, and a *promotion* at its end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import ClassVar, NamedTuple, Self

from sglang_gdn_cache.core.config import Config, Distances
from sglang_gdn_cache.core.placement.boundaries import Boundaries


class Place(StrEnum):
    """Kinds of checkpoint, in order of precedence: the first names a depth that several want."""

    HINT = "hint"
    BRANCH = "branch"
    PROMPT = "prompt"
    SYSTEM = "system"
    QUERY = "query"
    MESSAGE = "message"
    LEARNED = "learned"
    PART = "part"
    RUNG = "rung"
    CHUNK = "chunk"
    DECODE = "decode"
    REPLY = "reply"


RANK = {place: rank for rank, place in enumerate(Place)}

# The tokens that a checkpoint must save to be worth a slot: if a later prompt is expected to part
# just there, and if that is only a guess.
_LEAST_GAIN, _LEAST_GUESSED_GAIN = 16, 64
_GUESSES = (Place.MESSAGE, Place.PART)
_OPTIONAL = (Place.LEARNED, Place.PART, Place.RUNG)
"""The places that are left out where another checkpoint lies just before them."""
BY_CHANCE = 16
"""How many tokens two prompts may have in common past the place at which they really part."""
_RUNGS = (128, 384, 640, 1152, 2176)
"""How far before its end a shared stretch that is computed again leaves checkpoints."""
_SHORT_STRETCH = 256
_BEHIND_STOCK = 16
"""How far short of stock SGLang's checkpoint for a prompt ours may fall."""


class Target(NamedTuple):
    """A checkpoint is wanted at `depth`, or failing that just before it."""

    depth: int
    place: Place
    worth_a_forward: bool = False


@dataclass(frozen=True)
class Prompt:
    length: int
    restored: int = 0
    shared: int = 0
    """How many leading tokens another request is known to have too."""
    boundaries: Boundaries = Boundaries()  # noqa: RUF009 (it is frozen)
    hints: tuple[int, ...] = ()
    expected: Sequence[Target] = ()
    """Where the next prompt may part, before this one's end. See `habits.py`."""
    matched: int = 0
    """How many leading tokens have been computed before."""

    def starts(self) -> list[int]:
        """The expected partings that lie at a boundary, and so may stand in for a branch."""
        return [depth for depth, place, _ in self.expected if place is not Place.LEARNED]


class Saved(NamedTuple):
    snapshots: Sequence[Target]
    promotion: Target | None


@dataclass(frozen=True)
class Placement(Distances):
    cuts: ClassVar[bool] = False
    """Whether a forward ever stops early for a save."""

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**{each.name: getattr(config, each.name) for each in fields(cls)})

    @property
    def grid(self) -> int:
        return math.lcm(self.page, self.snapshot_interval)

    @property
    def slack(self) -> int:
        """How far short of all that a prompt shares its restore may fall, and count as a hit."""
        return self.grid + max(self.tail_tokens, self.snapshot_interval // 2)

    def prompt_end(self, length: int, boundaries: Boundaries) -> int:
        """Where the next turn parts from a prompt that it does not rewrite."""
        if (header_end := boundaries.header_end(length)) is None:
            return length - self.tail_tokens
        return min(header_end, length - 1)  # A prompt that is sent again computes its last token.

    def targets(self, prompt: Prompt) -> list[Target]:
        """The checkpoints that a prefill of `prompt` should leave, shallowest first."""
        targets: dict[int, Target] = {}
        for depth, place, least_gain in sorted(self._candidates(prompt), key=lambda c: RANK[c[1]]):
            depth = depth // self.page * self.page
            if depth - prompt.restored >= least_gain and not (
                place in _OPTIONAL and any(0 < depth - other < _LEAST_GAIN for other in targets)
            ):
                targets.setdefault(depth, Target(depth, place))
        # Stock saves each prompt at its last multiple of the grid, however little that gains.
        stocks = prompt.length // self.grid * self.grid
        if max(targets, default=prompt.restored) < stocks - _BEHIND_STOCK:
            depth = max(stocks, (prompt.length - self.tail_tokens) // self.page * self.page)
            targets[depth] = Target(depth, Place.PROMPT)
        return sorted(targets.values())

    def cut(self, targets: Sequence[Target], start: int, end: int) -> int | None:
        """Where a forward over [start, end) should stop instead, if anywhere."""
        return None

    def saves(
        self, targets: Sequence[Target], start: int, end: int, saved: int, more: bool
    ) -> Saved:
        """The saves of a prefill forward over [start, end).

        `saved` is the depth of the path's deepest checkpoint; `more` says that another
        chunk follows.
        """
        snapshots = [target for target in targets if start < target.depth < end]
        promotion = next((target for target in targets if target.depth == end), None)
        return Saved(snapshots, promotion or self._chunk_end(snapshots, end, saved, more))

    def reply_target(self, depth: int, last_depth: int, every_page: bool = False) -> Target | None:
        """The first save at `depth` or deeper of a decoding request, short of its last state.

        The request ends at `last_depth`, or sooner if it stops or is aborted. Its last state
        serves no prompt that changes the reply's end, and none at all off a page boundary.
        """
        interval = self.page if every_page and self.page > 1 else self.reply_interval
        boundary = (depth + interval - 1) // interval * interval
        if depth <= boundary < last_depth:
            return Target(boundary, Place.DECODE)
        last_page = last_depth // self.page * self.page
        return Target(last_page, Place.REPLY) if depth <= last_page < last_depth else None

    def _chunk_end(
        self, snapshots: Sequence[Target], end: int, saved: int, more: bool
    ) -> Target | None:
        previous = snapshots[-1].depth if snapshots else saved
        return Target(end, Place.CHUNK) if more and end - previous >= self.chunk_tokens else None

    def _candidates(self, prompt: Prompt) -> list[tuple[int, Place, int]]:
        """Each depth and place, with the tokens that it must gain over the restore."""
        end = self.prompt_end(prompt.length, prompt.boundaries)
        is_guessed = prompt.boundaries.header_end(prompt.length) is None
        found = [(end, Place.PROMPT, _LEAST_GUESSED_GAIN if is_guessed else _LEAST_GAIN)]
        found += [(hint, Place.HINT, 1) for hint in prompt.hints]
        found += self._branches(prompt, end)
        for depth, place, _ in prompt.expected:
            found.append((depth, place, _LEAST_GUESSED_GAIN if place in _GUESSES else _LEAST_GAIN))
        # Prompts that part ever earlier, as when a cursor moves up, can only be met halfway.
        if prompt.matched - prompt.restored > _SHORT_STRETCH:
            found += [(prompt.matched - back, Place.RUNG, _LEAST_GAIN) for back in _RUNGS]
        return found

    def _branches(self, prompt: Prompt, end: int) -> list[tuple[int, Place, int]]:
        shared, before = prompt.shared, prompt.shared - BY_CHANCE
        if shared >= prompt.length - 1:
            return [(end, Place.BRANCH, _LEAST_GAIN)]
        if near := [depth for depth in prompt.starts() if before <= depth <= shared]:
            return [(max(near), Place.BRANCH, _LEAST_GAIN)]
        # The last tokens of a match are often common by chance, and a third prompt parts sooner.
        sooner = [(before, Place.BRANCH, self.worthwhile_tokens)] if shared < end else []
        return [(shared, Place.BRANCH, _LEAST_GAIN), *sooner]
