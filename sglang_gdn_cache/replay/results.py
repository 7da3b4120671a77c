"""What a replay is given, and what it finds."""

from dataclasses import dataclass, field

from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.timing import Timing


@dataclass(frozen=True)
class Setup:
    geometry: Geometry
    timing: Timing = field(default_factory=Timing)
    chunk_tokens: int = 8192


@dataclass(frozen=True)
class Outcome:
    cached: list[int | None]
    """Each request's cached tokens; None for one that the memory cannot hold."""
    reasons: dict[str, int]
