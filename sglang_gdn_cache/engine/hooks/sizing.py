"""The wrappers of SGLang's sizing of the state pool, with separate pools and unified memory."""

import logging
from collections.abc import Callable
from fractions import Fraction

from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv.state_policy import StateSlotStrategy
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_context, get_schedule, get_server_args

from sglang_gdn_cache.engine.launch import settings, split
from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.launch.split import Split
from sglang_gdn_cache.engine.seams import wraps

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_slots_per_request: Fraction | None = None
"""Set by `divide_memory`. SGLang runs as many requests as this goes into the slots."""


class _Stocks(StateSlotStrategy, frozen=True):
    """A strategy that counts a request's slots as it would without our cache."""


def stocks_slots_per_request() -> int:
    """The slots that a request would hold on stock, launched with the operator's flags."""
    args: Arguments = get_server_args()
    strategy, schedule = args.mamba_radix_cache_strategy, get_schedule()
    is_plain = args.disable_overlap_schedule and (args.page_size or 1) == 1
    return _Stocks(
        extra_buffer=strategy != "no_buffer" and not (strategy == "auto" and is_plain),
        overlap=schedule.launches_before_result,
        lazy=strategy == "extra_buffer_lazy",
        skip_decode_lock=envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get(),
    ).slots_per_request()


@wraps(KVCacheConfigurator, "_calculate_mamba_ratio")
@wraps(StateSlotStrategy, "slots_per_request")
def slots_per_request(original: Callable[[object], int], sizer: object) -> int | Fraction:
    """Count one slot for a running request, and one for checkpoints unless the batch is sized."""
    if isinstance(sizer, _Stocks) or not settings.enabled():
        return original(sizer)
    args: Arguments = get_server_args()
    if settings.only_decodes(args.disaggregation_mode):
        return original(sizer)
    if _slots_per_request is not None and isinstance(sizer, KVCacheConfigurator):
        return _slots_per_request
    return 2 if args.max_running_requests is None else 1


@wraps(KVCacheConfigurator, "_handle_max_mamba_cache")
def divide_memory(
    original: Callable[[object, float], float], sizer: KVCacheConfigurator, total_rest_memory: float
) -> float:
    """Choose the number of slots where the operator named no size, and return the GiB for KV.

    SGLang's own sizing is asked what stock would have, and what a slot costs.
    """
    global _slots_per_request
    args: Arguments = get_server_args()
    schedule, ranks = get_schedule(), sizer.attn_dp_size
    chooses = settings.caches(args.disaggregation_mode) and split.names_no_size(args)
    if not chooses or schedule.max_mamba_cache_size is not None:
        return original(sizer, total_rest_memory)

    def kv_gib(sizes: Split) -> float:
        global _slots_per_request
        _slots_per_request = Fraction(sizes.slots, max(sizes.running, 1))
        get_context().override("sglang-gdn-cache", max_mamba_cache_size=sizes.slots * ranks)
        return original(sizer, total_rest_memory)

    _slots_per_request = Fraction(per_request := stocks_slots_per_request())
    stocks_gib, slots = original(sizer, total_rest_memory), get_schedule().max_mamba_cache_size
    asked = schedule.max_running_requests and max(1, schedule.max_running_requests // ranks)
    stock = Split(slots, min(asked or slots, slots // per_request))
    slot_gib = kv_gib(stock) - kv_gib(stock._replace(slots=slots + 1))
    tokens = sizer.config_from_budget(int(stocks_gib * _GIB)).max_total_num_tokens
    per_slot = split.tokens_per_slot(sizer.model_config.context_len, args.enable_hierarchical_cache)
    kv_slots = stocks_gib / slot_gib
    speculates = not sizer.spec_algorithm.is_none()
    ours = split.choose(stock, kv_slots, kv_slots * per_slot / tokens, asked, speculates)
    left = kv_gib(ours)
    logger.info(
        "GDN cache, sizes: none was named, so the states get %d slots where stock would take %d, "
        "and the KV %.2f times stock's room. A request needs one slot and not %d, so up to %d can "
        "run, against stock's %d. The aim is a slot for every %d tokens of KV. For many short "
        "conversations, or to choose yourself, give --mamba-full-memory-ratio.",
        *(ours.slots, stock.slots, left / stocks_gib, per_request),
        *(ours.running, stock.running, per_slot),
    )
    return left
