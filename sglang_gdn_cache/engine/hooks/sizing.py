"""The wrapper of SGLang's sizing of the state pool, with separate pools and unified memory."""

from collections.abc import Callable

from sglang.srt.mem_cache.kv.state_policy import StateSlotStrategy
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_server_args

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.seams import wraps


@wraps(KVCacheConfigurator, "_calculate_mamba_ratio")
@wraps(StateSlotStrategy, "slots_per_request")
def slots_per_request(original: Callable[[object], int], sizer: object) -> int:
    """Count one slot for a running request, and one for checkpoints unless the batch is sized."""
    if not settings.enabled():
        return original(sizer)
    args: Arguments = get_server_args()
    if settings.only_decodes(args.disaggregation_mode):
        return original(sizer)
    return 2 if args.max_running_requests is None else 1
