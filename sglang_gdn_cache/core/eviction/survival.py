"""The chance of reuse by age, counted for each kind of claim."""

import math
from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import mul, truediv

from sglang_gdn_cache.core.placement.exact import Place

# Where each age starts, in ticks.
AGES = (0, *(round(4 * 1.5**step) for step in range(24)))
_WIDTHS = [end - start for start, end in zip(AGES, (*AGES[1:], 2 * AGES[-1]), strict=True)]
_REFIT_TICKS = 64
# How many reuses a cohort must see for its own counts to weigh as much as its parent's.
_TRUST = 4.0
_TRUST_AGE = 32.0
# Counts are scaled down to this many, so that old traffic fades.
_MEMORY = 4096
_MOST_HAZARD = 0.9
# The chance of reuse at each age before any is seen. Ages widen, so this alone ranks by recency.
_PRIOR = 0.05
_PRIORS: dict[Hashable, float] = {
    Place.CHUNK: 0.01,
    Place.RUNG: 0.01,
    Place.HINT: 0.25,
    "used": 0.1,
    "superseded": 0.002,
    "left": 0.01,
}


class Cohort:
    """Claims that look alike. Each of its counts is also its parent's.

    One with `factors` has no counts of its own, which would be too few. Each factor is the part of
    the parent that has one of its traits, and moves the parent's chances independently.
    """

    def __init__(
        self, parent: "Cohort | None", prior: float, factors: "Sequence[Cohort]" = ()
    ) -> None:
        self.parent, self.prior, self.factors = parent, prior, factors
        self.line: list[Cohort] = [*(factors or [self]), *(parent.line if parent else ())]
        self.reused = [0.0] * len(AGES)
        self.passed = [0.0] * len(AGES)
        self.waiting = [0] * len(AGES)
        self.hazards: list[float] = []
        self.rates: dict[int, float] = {}
        """The results of `Survival.rate` by age, which hold until the counts are next fitted."""
        self.fitted = -1

    def enter(self) -> None:
        for cohort in self.line:
            cohort.waiting[0] += 1

    def survive(self, age: int) -> None:
        for cohort in self.line:
            cohort.waiting[age] -= 1
            cohort.waiting[age + 1] += 1
            cohort.passed[age] += 1

    def leave(self, age: int, reused: bool) -> None:
        for cohort in self.line:
            cohort.waiting[age] -= 1
            cohort.reused[age] += reused


class Survival:
    def __init__(self) -> None:
        self._cohorts: dict[tuple, Cohort] = {}
        self._ticks = 0
        self.untaught = Cohort(None, _PRIOR)
        """A cohort that counts nothing, and so always ranks its claims by recency."""
        self.untaught.line = []

    def tick(self) -> None:
        self._ticks += 1
        if not self._ticks % _REFIT_TICKS:
            for cohort in self._cohorts.values():
                cohort.rates = {}

    def cohort(self, kind: tuple[Hashable, ...], traits: tuple[int, ...] = ()) -> Cohort:
        """The cohort of a `kind`, which runs from the coarsest feature to the finest."""
        if (kind, traits) not in self._cohorts:
            factors = [self.cohort((*kind, trait)) for trait in enumerate(traits)]
            above = kind if traits else kind[:-1]
            parent = self.cohort(above) if above else None
            self._cohorts[kind, traits] = Cohort(parent, _PRIORS.get(kind[0], _PRIOR), factors)
        return self._cohorts[kind, traits]

    def rate(self, cohort: Cohort, age: int) -> float:
        """Reuses per tick held, if a claim of this age is kept for the best length of time."""
        if age not in cohort.rates:
            best, reuses, ticks, alive = 0.0, 0.0, 0.0, 1.0
            for hazard, width in zip(self._fit(cohort)[age:], _WIDTHS[age:], strict=True):
                reuses += alive * hazard
                ticks += alive * (1 - hazard / 2) * width
                alive *= 1 - hazard
                if reuses > best * ticks:
                    best = reuses / ticks
            cohort.rates[age] = best
        return cohort.rates[age]

    def chance(self, cohort: Cohort, age: int) -> float:
        """The probability that a claim of this age is ever reused."""
        return 1 - math.prod([1 - hazard for hazard in self._fit(cohort)[age:]])

    def _fit(self, cohort: Cohort) -> list[float]:
        """The chance of a reuse at each age, for a claim that has reached it."""
        if cohort.fitted != (epoch := self._ticks // _REFIT_TICKS):
            cohort.fitted = epoch
            cohort.hazards = self._combined(cohort) if cohort.factors else self._counted(cohort)
        return cohort.hazards

    def _combined(self, cohort: Cohort) -> list[float]:
        assert cohort.parent is not None
        hazards = usual = self._fit(cohort.parent)
        for factor in cohort.factors:
            hazards = list(map(mul, hazards, map(truediv, self._fit(factor), usual)))
        return list(map(min, hazards, repeat(_MOST_HAZARD)))

    def _counted(self, cohort: Cohort) -> list[float]:
        for age, (reused, passed) in enumerate(zip(cohort.reused, cohort.passed, strict=True)):
            if reused + passed > _MEMORY:
                keep = _MEMORY / (reused + passed)
                cohort.reused[age], cohort.passed[age] = reused * keep, passed * keep
        trials = [
            reused + passed + waiting / 2
            for reused, passed, waiting in zip(
                cohort.reused, cohort.passed, cohort.waiting, strict=True
            )
        ]
        if cohort.parent:
            shape = self._fit(cohort.parent)
            expected = sum(map(mul, shape, trials))
            scale = (sum(cohort.reused) + _TRUST) / (expected + _TRUST)
            priors = list(map(min, map(mul, shape, repeat(scale)), repeat(_MOST_HAZARD)))
            trust = _TRUST_AGE
        else:
            priors, trust = [cohort.prior] * len(AGES), 0.5
        return [
            (reused + trust) / (count + trust / prior)
            for reused, count, prior in zip(cohort.reused, trials, priors, strict=True)
        ]
