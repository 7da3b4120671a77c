"""The seams of KV events and of the choice of a data-parallel rank."""

from sglang_gdn_cache.engine.seams.seam import Seam

ROUTING_SEAMS: tuple[Seam, ...] = ()
