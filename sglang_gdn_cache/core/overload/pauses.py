"""How long conversations pause, and so how long a paused one's room is worth keeping."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

# Where each age starts, in seconds. The last ends after about an hour.
_AGES = (0.0, *(0.05 * 1.3**step for step in range(44)))
_WIDTHS = [end - start for start, end in pairwise(_AGES)]
# Counts are halved at this many pauses, so that old traffic fades.
_MEMORY = 1024


class Pauses:
    """A histogram of the pauses of one kind of context."""

    def __init__(self) -> None:
        self._returned = [0.0] * len(_WIDTHS)
        self._ended = [0.0] * len(_WIDTHS)
        self._spent = [0.0] * len(_WIDTHS)
        """The seconds that the pauses which ended at an age had spent in it."""
        self._options: list[tuple[float, float, float]] = []
        """A lease's length, the chance of a return within it, and the wait to expect."""

    def record(self, seconds: float, returned: bool) -> None:
        """Count a pause that has ended, or that is no longer watched."""
        age, spent = _place(seconds)
        self._returned[age] += returned and seconds < _AGES[-1]
        self._ended[age] += 1
        self._spent[age] += spent
        if sum(self._ended) > _MEMORY:
            for counts in (self._returned, self._ended, self._spent):
                counts[:] = [count / 2 for count in counts]

    def fit(self, ongoing: Iterable[float]) -> None:
        """Work out the possible leases. Without the `ongoing` pauses, all would seem to return."""
        ended, spent = self._ended[:], self._spent[:]
        for age, within in map(_place, ongoing):
            ended[age] += 1
            spent[age] += within
        self._options = []
        returns = waited = 0.0
        older = sum(ended)
        for age, width in enumerate(_WIDTHS):
            older -= ended[age]
            # One imagined pause that never ends keeps a single return from counting as a rule.
            rate = self._returned[age] / (spent[age] + (older + 1) * width)
            chance = -math.expm1(-rate * width)
            waited += (1 - returns) * (chance / rate if rate else width)
            returns += (1 - returns) * chance
            if rate:
                self._options.append((_AGES[age + 1], returns, waited))

    def lease(self, worth: float) -> float:
        """The time to wait that gains most, if a return is worth `worth` seconds of waiting."""
        gains = ((returns * worth - waited, seconds) for seconds, returns, waited in self._options)
        return max([(0.0, 0.0), *gains])[1]


def _place(seconds: float) -> tuple[int, float]:
    seconds = max(seconds, 0.0)
    age = min(bisect_right(_AGES, seconds), len(_WIDTHS)) - 1
    return age, min(seconds - _AGES[age], _WIDTHS[age])
