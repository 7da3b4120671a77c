"""Counts that only grow, for metrics and the replay."""

from collections import Counter
from dataclasses import dataclass, field

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip, Tier

METRIC_PREFIX = "sglang:gdn_cache_"


@dataclass
class Stats:
    saves: Counter[Place] = field(default_factory=Counter)
    skips: Counter[Skip] = field(default_factory=Counter)
    restores: int = 0
    tier_restores: Counter[Tier] = field(default_factory=Counter)
    evictions: int = 0
    tier_evictions: Counter[Tier] = field(default_factory=Counter)
    requests: Counter[Reason] = field(default_factory=Counter)
    tokens_lost: Counter[Reason] = field(default_factory=Counter)
    tokens_restored: int = 0
    prompt_tokens: int = 0
    held_back: int = 0
    held_back_seconds: float = 0.0
    held_back_tokens: int = 0
    # These two also fall.
    held_back_now: int = 0
    longest_hold: float = 0.0
