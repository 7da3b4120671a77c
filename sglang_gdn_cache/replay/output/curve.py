"""Throughput against each user's speed, by which AgentX compares servers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

Summaries = Sequence[dict[str, Any]]
RIVALS = "stock", "stock_best"


class Point(NamedTuple):
    interactivity: float
    """Output tokens a second for one user, end to end, that nine in ten requests reach."""
    throughput: float


def points_of(summaries: Summaries, name: str) -> list[Point]:
    """A contestant's points. Those of `stock_best` are every setting of stock that was tried."""
    if name == "stock_best":
        scores = [each for summary in summaries for each in summary["stock_trials"]]
    else:
        scores = [summary["agentx"][name] for summary in summaries if name in summary["agentx"]]
    return [Point(each["e2e_interactivity"], each["tokens_per_second_per_gpu"]) for each in scores]


def frontier(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats on both counts, the most interactive first."""
    kept: list[Point] = []
    for point in sorted(points, reverse=True):
        if not kept or point.throughput > kept[-1].throughput:
            kept.append(point)
    return kept


def throughput_at(points: Sequence[Point], interactivity: float) -> float | None:
    """The most that is served at `interactivity` or more, by straight lines between the points.

    None if no point is that interactive.
    """
    kept = frontier(points)
    if not kept or interactivity > kept[0].interactivity:
        return None
    for fast, slow in pairwise(kept):
        if interactivity >= slow.interactivity:
            part = (fast.interactivity - interactivity) / (fast.interactivity - slow.interactivity)
            return fast.throughput + part * (slow.throughput - fast.throughput)
    return kept[-1].throughput


def compare(summaries: Summaries) -> None:
    """Add `gdn_over`: at each load, our throughput over each rival's at our interactivity there."""
    rivals = {name: points_of(summaries, name) for name in RIVALS}
    for summary in summaries:
        for ours in points_of([summary], "gdn"):
            theirs = {n: throughput_at(points, ours.interactivity) for n, points in rivals.items()}
            summary["gdn_over"] = {
                name: ours.throughput / rate if rate else None for name, rate in theirs.items()
            }
