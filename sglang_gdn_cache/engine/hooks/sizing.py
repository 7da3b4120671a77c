"""How many state slots SGLang is to count on for each running request."""

from collections.abc import Callable

from sglang.srt.runtime_context import get_server_args

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams.startup_shapes import ServerArgs


def slots_per_request() -> int | None:
    """A request holds one slot. Left to choose, we keep as many again for checkpoints."""
    args: ServerArgs = get_server_args()
    if settings.only_decodes(args.disaggregation_mode):
        return None
    return 2 if args.max_running_requests is None else 1


def in_place_of_stocks(original: Callable[[object], int], sizer: object) -> int:
    return (settings.enabled() and slots_per_request()) or original(sizer)
