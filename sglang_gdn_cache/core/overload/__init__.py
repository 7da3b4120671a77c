"""Who is held back when the contexts in use outgrow the memory.

Times are seconds that the caller supplies, and that every rank must supply alike.
"""

from sglang_gdn_cache.core.overload.contexts import Capacity, Context
from sglang_gdn_cache.core.overload.gate import Gate

__all__ = ["Capacity", "Context", "Gate"]
