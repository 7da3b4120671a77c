"""The seams of KV events and of the choice of a data-parallel rank."""

from sglang_gdn_cache.engine.seams import routing_shapes  # noqa: F401 (adds to SHAPES)
from sglang_gdn_cache.engine.seams.seam import FIELD, Seam, Use

_CONTROLLER = "sglang.srt.managers.data_parallel_controller.DataParallelController"
_HOME = "Sends a conversation back to the data-parallel rank that holds it."
_CHOOSE = "Let a plugin add a load-balancing method."
_STATES = "Publish recurrent states in the KV event stream."

ROUTING_SEAMS = (
    Seam(
        Use.REPLACED,
        "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache.take_events",
        "(self)",
        why="With --kv-events-config, adds checkpoints to the stream.",
        upstream=_STATES,
    ),
    *(
        Seam(
            Use.WRITTEN,
            f"sglang.srt.disaggregation.kv_events.BlockStored.{name}",
            FIELD,
            why="Gives a restorable block its checkpoint's tier, and what SGLang's own event has.",
            upstream=_STATES,
        )
        for name in ("medium", "session_id", "mm_routing_spans")
    ),
    Seam(
        Use.WRAPPED,
        f"{_CONTROLLER}.round_robin_scheduler",
        "(self, req)",
        _HOME,
        _CHOOSE,
        hook="sglang_gdn_cache.engine.hooks.ranks:choose_rank",
    ),
    Seam(Use.CALLED, f"{_CONTROLLER}._routable_workers", "(self)", _HOME, _CHOOSE),
    Seam(Use.WRITTEN, f"{_CONTROLLER}.round_robin_counter", FIELD, _HOME, _CHOOSE),
)
