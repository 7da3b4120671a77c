"""Where checkpoints go: pure functions of a prompt's lengths.

A forward can leave a *snapshot* at any depth inside it, and a *promotion* at its end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import ClassVar, NamedTuple, Self

from sglang_gdn_cache.core.config import Config, Distances


class Place(StrEnum):
    """Kinds of checkpoint, in order of precedence: the first names a depth that several want."""

    HINT = "hint"
    BRANCH = "branch"
    PROMPT = "prompt"
    SYSTEM = "system"
    QUERY = "query"
    MESSAGE = "message"
    CHUNK = "chunk"
    DECODE = "decode"
    REPLY = "reply"


RANK = {place: rank for rank, place in enumerate(Place)}

# The tokens that a checkpoint must save to be worth a slot: if a later prompt is expected to part
# just there, and if that is only a guess.
_LEAST_GAIN, _LEAST_GUESSED_GAIN = 16, 64
_LONGEST_HEADER = 64
_BEHIND_STOCK = 16
"""How far short of stock SGLang's checkpoint for a prompt ours may fall."""


@dataclass(frozen=True)
class Boundaries:
    """Depths at which a chat template starts a message."""

    system_end: int | None = None
    last_message: int | None = None
    reply_start: int | None = None
    """The start of the generation prompt."""
    reply_header: int = 0
    """How many tokens of the generation prompt the next turn will render as they are."""
    query_end: int | None = None
    """In a tool loop, where the next query will make the template rewrite the prompt."""


@dataclass(frozen=True)
class Prompt:
    length: int
    restored: int = 0
    shared: int = 0
    """How many leading tokens another request is known to have too."""
    boundaries: Boundaries = Boundaries()
    hints: tuple[int, ...] = ()


class Target(NamedTuple):
    """A checkpoint is wanted at `depth`, or failing that just before it."""

    depth: int
    place: Place
    worth_a_forward: bool = False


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

    def targets(self, prompt: Prompt) -> list[Target]:
        """The checkpoints that a prefill of `prompt` should leave, shallowest first."""
        targets: dict[int, Target] = {}
        for depth, place, least_gain in sorted(self._candidates(prompt), key=lambda c: RANK[c[1]]):
            depth = depth // self.page * self.page
            if depth - prompt.restored >= least_gain:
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
        bounds = prompt.boundaries
        end, end_gain = prompt.length - self.tail_tokens, _LEAST_GUESSED_GAIN
        # A reply that the prompt has begun, for the model to go on with, is no generation prompt.
        if bounds.reply_start is not None and prompt.length - bounds.reply_start < _LONGEST_HEADER:
            # A prompt that is sent again computes its last token.
            end = min(bounds.reply_start + bounds.reply_header, prompt.length - 1)
            end_gain = _LEAST_GAIN
        starts = [
            (depth, place, _LEAST_GUESSED_GAIN if place is Place.MESSAGE else _LEAST_GAIN)
            for depth, place in self._at_boundaries(bounds)
            if depth is not None
        ]
        return [
            *((hint, Place.HINT, 1) for hint in prompt.hints),
            *self._branches(prompt, end, [depth for depth, *_ in starts]),
            (end, Place.PROMPT, end_gain),
            *starts,
        ]

    def _at_boundaries(self, bounds: Boundaries) -> list[tuple[int | None, Place]]:
        return [
            (bounds.system_end, Place.SYSTEM),
            (bounds.query_end, Place.QUERY),
            (bounds.last_message, Place.MESSAGE),
        ]

    def _branches(
        self, prompt: Prompt, end: int, starts: list[int]
    ) -> list[tuple[int, Place, int]]:
        shared, before = prompt.shared, prompt.shared - _LEAST_GAIN
        if shared >= prompt.length - 1:
            return [(end, Place.BRANCH, _LEAST_GAIN)]
        if near := [depth for depth in starts if before <= depth <= shared]:
            return [(max(near), Place.BRANCH, _LEAST_GAIN)]
        # The last tokens of a match are often common by chance, and a third prompt parts sooner.
        sooner = [(before, Place.BRANCH, self.worthwhile_tokens)] if shared < end else []
        return [(shared, Place.BRANCH, _LEAST_GAIN), *sooner]
