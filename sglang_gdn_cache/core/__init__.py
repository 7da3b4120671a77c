"""The decisions of the cache, as plain Python: no tensors and no SGLang.

The names below are all that the engine may use: the manager, and the records that pass between
the two. The engine also implements the protocols in `ports.py`, through which the core calls out.
"""

from sglang_gdn_cache.core.config import Config
from sglang_gdn_cache.core.eviction.priorities import PLAIN_TTL
from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.core.overload.holds import Verdict
from sglang_gdn_cache.core.placement.boundaries import Boundaries
from sglang_gdn_cache.core.plan import Copy, Plan, Row, Snapshot, VerifySlot
from sglang_gdn_cache.core.ports import Block
from sglang_gdn_cache.core.reporting.reasons import Loss, Outcome, Reason, Tier
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX, METRICS, Stats
from sglang_gdn_cache.core.request import Match, Request
from sglang_gdn_cache.core.slots import Node, Role, SlotId, StateError

__all__ = [
    "METRICS",
    "METRIC_PREFIX",
    "PLAIN_TTL",
    "Block",
    "Boundaries",
    "Config",
    "Copy",
    "Loss",
    "Manager",
    "Match",
    "Node",
    "Outcome",
    "Plan",
    "Reason",
    "Request",
    "Role",
    "Row",
    "SlotId",
    "Snapshot",
    "StateError",
    "Stats",
    "Tier",
    "Verdict",
    "VerifySlot",
]
