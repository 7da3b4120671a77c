"""Which checkpoints leave when memory is full. The clock counts admitted requests."""

from sglang_gdn_cache.core.eviction.learned import Learned
from sglang_gdn_cache.core.eviction.policy import Checkpoint, GreedyDual, Lru, Policy

POLICIES: dict[str, type[Policy]] = {"learned": Learned, "greedy-dual": GreedyDual, "lru": Lru}

__all__ = ["POLICIES", "Checkpoint", "Policy"]
