"""Refuses, in the launcher, the sizes that would stop a scheduler once the weights are loaded."""

from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG

LEAST_SLOTS = 2


def refuse(args: Arguments) -> None:
    slots, ranks = args.max_mamba_cache_size, args.attn_dp_size or 1
    ratio = args.mamba_full_memory_ratio
    if slots is not None:
        if slots < LEAST_SLOTS * ranks:
            raise ValueError(
                f"{ENABLE_FLAG} needs at least {LEAST_SLOTS} state slots on each rank, one for a "
                f"request and one for a checkpoint. Raise --max-mamba-cache-size from {slots} to "
                f"{LEAST_SLOTS * ranks} or more."
            )
    elif ratio is not None and ratio <= 0 and not args.enable_unified_memory:
        raise ValueError("--mamba-full-memory-ratio leaves no state slots. Raise it above 0.")
    if args.max_running_requests is not None and args.max_running_requests < 1:
        raise ValueError("--max-running-requests lets no request run. Raise it to 1 or more.")
    least = max(args.page_size or 1, 2)
    if args.max_total_tokens is not None and args.max_total_tokens < least:
        raise ValueError(f"--max-total-tokens holds no request. Raise it to {least} or more.")
