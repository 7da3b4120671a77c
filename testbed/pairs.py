"""Ratios of measurements that were taken in pairs, on a machine whose speed drifts."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats


class Ratio(NamedTuple):
    """The geometric mean of the pairs' ratios, and its 95% interval by Student's t."""

    mean: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.2f} to {self.high:.2f})"
        return f"{self.mean:.2f}{interval}"


def paired(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return Ratio(math.exp(mean), None, None)
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))
