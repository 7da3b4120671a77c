"""The seams: each place where the engine wraps, overrides or writes SGLang, or uses a private name.

A seam is declared by a decorator on the code that makes the contact, and that code's docstring is
its reason. The table, the check at start-up and `doctor`'s report are derived from the decorators.
"""

from sglang_gdn_cache.engine.seams.check import mismatch, mismatches, require_match
from sglang_gdn_cache.engine.seams.declarations import Seam, Use, table, uses, wraps, writes
from sglang_gdn_cache.engine.seams.wrapping import install, not_in_force, register_launch_hooks

__all__ = [
    "Seam",
    "Use",
    "install",
    "mismatch",
    "mismatches",
    "not_in_force",
    "register_launch_hooks",
    "require_match",
    "table",
    "uses",
    "wraps",
    "writes",
]
