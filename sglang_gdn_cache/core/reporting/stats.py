"""The cache's counts. Each field of `Stats` is also a Prometheus metric, and is declared here."""

# ruff: noqa: RUF009 (`_count_by` returns a `field`)

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.reasons import Outcome, Reason, Skip, Tier

METRIC_PREFIX = "sglang:gdn_cache_"


class Metric(NamedTuple):
    """How a field of `Stats` is exported."""

    text: str
    label: str | None = None
    """The label by which a `Counter` is keyed. Each of its `values` has a series from the start."""
    values: Iterable[str] = ()
    gauge: str | None = None
    """The name of a gauge. Any other field is a counter, named `<field>_total`."""


def _count(text: str, gauge: str | None = None) -> Any:
    return field(default=0, metadata={"metric": Metric(text, gauge=gauge)})


def _count_by(label: str, values: Iterable[str], text: str) -> Any:
    return field(default_factory=Counter, metadata={"metric": Metric(text, label, values)})


@dataclass
class Stats:
    saves: Counter[Place] = _count_by(
        "place", Place, "Checkpoints published, by their place in the request."
    )
    skips: Counter[Skip] = _count_by("cause", Skip, "Saves that were wanted but not made.")
    restores: int = _count("States copied into a live slot.")
    tier_restores: Counter[Tier] = _count_by(
        "tier", Tier, "Requests that started from a checkpoint, by where it was."
    )
    evictions: int = _count("Checkpoints evicted from the device, to the host or for good.")
    tier_evictions: Counter[Tier] = _count_by(
        "tier", (Tier.DEVICE, Tier.HOST), "Checkpoints lost, by where they were."
    )
    requests: Counter[Reason] = _count_by(
        "reason", Reason, "Requests admitted, by the reason that their reply gives."
    )
    tokens_lost: Counter[Reason] = _count_by(
        "reason", Reason, "Prompt tokens seen before but computed again."
    )
    tokens_restored: int = _count("Prompt tokens that a checkpoint spared.")
    prompt_tokens: int = _count("Prompt tokens of the requests admitted.")
    # The client files a counter under its name without `_total`, where this one would merge
    # with the gauge `held_back`.
    held_back: int = _count("Requests that have been held back. It only grows.", "held_back_total")
    held_back_seconds: float = _count("The time for which requests have been held back.")
    held_back_tokens: int = _count("Prompt tokens of the requests that have been held back.")
    held_back_now: int = _count("Requests that are held back now.", "held_back")
    longest_hold: float = _count(
        "The longest wait so far among those held back now.", "longest_hold_seconds"
    )
    rewritten_tokens: int = _count(
        "Prompt tokens that were computed because the chat template had rewritten past replies."
    )
    ahead_guesses: Counter[Outcome] = _count_by(
        "outcome", Outcome, "Guesses at a chat's next turn, by what became of them."
    )
    ahead_forwards: int = _count("Forwards that were spent on guesses.")
    ahead_tokens: int = _count("Tokens that were computed for guesses.")
    ahead_tokens_saved: int = _count("Tokens of guesses that a next turn then did not compute.")


METRICS: dict[str, Metric] = {each.name: each.metadata["metric"] for each in fields(Stats)}
