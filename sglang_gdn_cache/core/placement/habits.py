"""A *habit* is a place at which the next prompt tends to part, counted from a boundary.

One parting can be counted from many boundaries. A habit remembers them all, and each parting that
confirms it rules out those from which the distance has changed. These are pure functions.
"""

from msgspec import Struct
from msgspec.structs import replace

from sglang_gdn_cache.core.placement import boundaries
from sglang_gdn_cache.core.placement.boundaries import Anchor, Boundaries
from sglang_gdn_cache.core.placement.exact import BY_CHANCE, Place, Target

_Sighting = tuple[Anchor, int, int]
"""A boundary, and the least and the greatest offset from it at which prompts have parted."""

# A habit costs a save each time that it is tried. A parting that confirms it earns more tries.
_FIRST_TRIES, _EARNED_TRIES, _MOST_TRIES = 16, 8, 32
TRIAL = 2
"""The tries of a habit that a conversation has shown only once, or has from its tenant."""
_NEAR = 512
"""Partings this close are taken for one rewrite whose length varies."""
_MOST_CONFIRMED, _MOST_UNCONFIRMED = 4, 6
# A prompt gets this many learned checkpoints at most, and this far apart at least.
_MOST_SAVES, _APART = 3, 64


class Habit(Struct, frozen=True, gc=False):
    place: Place
    anchor: Anchor
    offset: int = 0
    tries: int | None = None
    """How many more prompts get a save for this habit. None if all do."""
    sightings: tuple[_Sighting, ...] = ()
    is_confirmed: bool = True


Habits = tuple[Habit, ...]


def _innate(place: Place, anchor: Anchor, tries: int | None = None) -> Habit:
    return Habit(place, anchor, 0, tries, ((anchor, 0, 0),))


INNATE: Habits = (
    # Many chats part at one system prompt's end. That must not hide a rewrite that begins there.
    Habit(Place.SYSTEM, boundaries.SYSTEM),
    _innate(Place.QUERY, boundaries.QUERY),
    _innate(Place.MESSAGE, boundaries.MESSAGE),
    _innate(Place.PART, boundaries.BEGUN_REPLY, _FIRST_TRIES),
    _innate(Place.PART, boundaries.MEDIA, _FIRST_TRIES),
    _innate(Place.PART, boundaries.LAST_PART, _FIRST_TRIES),
    _innate(Place.PART, boundaries.SCORED, _FIRST_TRIES),
)
"""What is expected of a tenant that has shown nothing yet."""


def expect(
    habits: Habits, shown: Boundaries, length: int, restored: int, end: int
) -> tuple[list[Target], Habits]:
    """Where the next prompt may part from one that is computed from `restored` on.

    From `end` on, the prompt's own checkpoint serves it. Also returns the habits, less the tries
    that this has taken.
    """
    depths = shown.named(length)
    targets: list[Target] = []
    learned: list[int] = []
    left = habits
    for index, habit in enumerate(habits):
        if habit.place is Place.LEARNED and habit.tries and habit.anchor not in depths:
            depths = shown.listed(length)
        if habit.tries == 0 or habit.anchor not in depths:
            continue
        depth = depths[habit.anchor] + habit.offset
        if habit.tries is not None:
            if not restored + BY_CHANCE <= depth < end:
                continue
            left = (*left[:index], replace(habit, tries=habit.tries - 1), *left[index + 1 :])
        if habit.place is Place.LEARNED:
            learned.append(depth)
        else:
            targets.append(Target(depth, habit.place))
    previous = -_APART
    for depth in sorted(learned[:_MOST_SAVES]) if learned else ():
        if depth - previous >= _APART:
            targets.append(Target(previous := depth, Place.LEARNED))
    return targets, left


def confirm(habits: Habits, parting: dict[Anchor, int], page: int) -> Habits | None:
    """Credit the habit that a parting fits, by its offset from each boundary. None if none fits.

    The tree rounds a parting down to a page, so within a page the greatest offset is the truest.
    """
    for habit in habits:
        fits = [
            (anchor, min(least, parting[anchor]), max(most, parting[anchor]))
            for anchor, least, most in habit.sightings
            if anchor in parting
        ]
        fits = [each for each in fits if each[2] - each[1] < max(page, BY_CHANCE)]
        if not fits:
            continue
        anchor, least, most = min(fits, key=lambda each: max(each[2] - each[1], page - 1))
        if habit.tries is not None:
            offset = min(most, least + page - 1)
            tries = min(habit.tries + _EARNED_TRIES, _MOST_TRIES)
            confirmed = Habit(habit.place, anchor, offset, tries, tuple(fits))
            return _trimmed([confirmed, *(other for other in habits if other is not habit)])
        if least > -page:
            return habits
    return None


def add(habits: Habits, parting: dict[Anchor, int], tries: int) -> Habits:
    """Add a parting that no habit fits, counted from its nearest boundary.

    With others near it, it aims short of them all and is tried in their place. Alone, it gets
    only `tries`.
    """
    anchor, offset = next(iter(parting.items()))
    near, others = [], []
    for habit in habits:
        found = [
            least
            for seen, least, _ in habit.sightings
            if habit.place is Place.LEARNED and seen == anchor and abs(least - offset) <= _NEAR
        ]
        near += found
        others.append(replace(habit, tries=0) if found and not habit.is_confirmed else habit)
    # The last tokens of a match are often common by chance, but a boundary before them is not.
    aim = min([offset, *near])
    aim = max(aim - BY_CHANCE, 0) if aim >= 0 else aim - BY_CHANCE
    sightings = tuple((each, at, at) for each, at in parting.items())
    new = Habit(Place.LEARNED, anchor, aim, _EARNED_TRIES if near else tries, sightings, False)
    return _trimmed([new, *others])


def on_trial(habits: Habits) -> Habits:
    """A tenant's habits, as a new conversation of its starts with them."""
    return tuple(
        replace(habit, tries=TRIAL) if habit.place is Place.LEARNED and habit.tries else habit
        for habit in habits
    )


def _trimmed(habits: list[Habit]) -> Habits:
    """The innate habits, and then the first of the confirmed and of the other learned ones."""
    learned = [habit for habit in habits if habit.place is Place.LEARNED]
    return (
        *(habit for habit in habits if habit.place is not Place.LEARNED),
        *[habit for habit in learned if habit.is_confirmed][:_MOST_CONFIRMED],
        *[habit for habit in learned if not habit.is_confirmed][:_MOST_UNCONFIRMED],
    )
