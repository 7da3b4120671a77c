"""All of the package's contact with SGLang's private code."""

from sglang_gdn_cache.engine.seams.check import mismatches, require_match
from sglang_gdn_cache.engine.seams.route import backport, install, not_in_force, patched
from sglang_gdn_cache.engine.seams.table import SEAMS

__all__ = ["SEAMS", "backport", "install", "mismatches", "not_in_force", "patched", "require_match"]
