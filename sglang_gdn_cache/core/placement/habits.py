"""A *habit* is a place at which the next prompt tends to part, counted from a boundary.

One parting can be counted from many boundaries. A habit remembers them all, and each parting that
confirms it rules out those from which the distance has changed. These are pure functions.
"""

from math import inf

from msgspec import Struct
from msgspec.structs import replace

from sglang_gdn_cache.core.placement import boundaries
from sglang_gdn_cache.core.placement.boundaries import Anchor, Boundaries
from sglang_gdn_cache.core.placement.exact import BY_CHANCE, Place, Target

Parting = dict[Anchor, int]
"""The offset from each nearby boundary at which a prompt has parted, the nearest first."""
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
"""The innate habits come first."""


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
    depths = shown.listed(length) if habits[-1].place is Place.LEARNED else shown.named(length)
    targets: list[Target] = []
    learned: list[tuple[int, bool]] = []
    left = habits
    for index, habit in enumerate(habits):
        if habit.tries == 0 or habit.anchor not in depths:
            continue
        depth = depths[habit.anchor] + habit.offset
        if habit.tries is not None:
            if not restored + BY_CHANCE <= depth < end:
                continue
            left = (*left[:index], replace(habit, tries=habit.tries - 1), *left[index + 1 :])
        if habit.place is Place.LEARNED:
            learned.append((depth, habit.is_confirmed))
        else:
            targets.append(Target(depth, habit.place))
    return targets + _apart(learned) if learned else targets, left


def _apart(learned: list[tuple[int, bool]]) -> list[Target]:
    """The shallowest of these depths that lie apart. A confirmed one gives way only to another."""
    kept: list[tuple[int, bool]] = []
    for depth, is_confirmed in sorted(learned):
        if kept and is_confirmed > kept[-1][1] and depth - kept[-1][0] <= BY_CHANCE:
            kept.pop()  # That one only aimed short of this one.
        if not kept or depth - kept[-1][0] >= _APART or is_confirmed > kept[-1][1]:
            kept.append((depth, is_confirmed))
    return [Target(depth, Place.LEARNED) for depth, _ in kept[:_MOST_SAVES]]


def credit(habits: Habits, hit: Parting, page: int) -> Habits:
    """Give more tries to the habits whose checkpoint a prompt has hit, at these offsets."""
    return tuple(
        replace(habit, tries=min(habit.tries + _EARNED_TRIES, _MOST_TRIES))
        if habit.tries is not None and 0 <= habit.offset - hit.get(habit.anchor, inf) < page
        else habit
        for habit in habits
    )


def learn(habits: Habits, parting: Parting, page: int, tries: int) -> Habits:
    """Confirm the habit that a parting fits, or else add one. If it is like no other, with `tries`.

    The tree rounds a parting down to a page, so within a page the greatest offset is the truest.
    """
    for habit in habits:
        if not (fits := _fitting(habit, parting, page)):
            continue
        anchor, least, most = min(fits, key=lambda each: max(each[2] - each[1], page - 1))
        if habit.tries is None:
            if least > -page:
                return habits
            continue
        earned = min(habit.tries + _EARNED_TRIES, _MOST_TRIES)
        confirmed = Habit(habit.place, anchor, min(most, least + page - 1), earned, fits)
        if not habit.is_confirmed and habit.anchor not in (each[0] for each in fits):
            # The distance from a further boundary may have come out the same by chance.
            habits = _add(habits, parting, tries)
        elif habit.is_confirmed or parting[habit.anchor] - habit.offset < 2 * BY_CHANCE + page:
            habits = tuple(other for other in habits if other is not habit)
        return _trimmed([confirmed, *habits])
    return _add(habits, parting, tries)


def _fitting(habit: Habit, parting: Parting, page: int) -> tuple[_Sighting, ...]:
    """The sightings of `habit` that `parting` agrees with, each widened to include it."""
    fits = []
    for anchor, least, most in habit.sightings:
        if anchor in parting:
            least, most = min(least, parting[anchor]), max(most, parting[anchor])
            is_likely = habit.is_confirmed or anchor == habit.anchor
            if most - least < max(page, BY_CHANCE * is_likely):
                fits.append((anchor, least, most))
    return tuple(fits)


def _add(habits: Habits, parting: Parting, tries: int) -> Habits:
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
