"""Builds the cache inside a scheduler process."""

import logging
import math
from dataclasses import asdict
from importlib.metadata import version

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv.state_storage import StateStorage
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_unified_radix_cache
from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_model,
    get_observability,
    get_schedule,
    get_serving,
    get_spec,
    mamba_cache_chunk_size,
    mamba_track_grid,
    max_speculative_num_draft_tokens,
)

from sglang_gdn_cache.core import Config
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.engine.launch import prefill
from sglang_gdn_cache.engine.launch.limits import LEAST_SLOTS
from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG, Settings, flag_of, require_events
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.metrics import metrics_of_this_rank
from sglang_gdn_cache.engine.scheduler.ranks import Facts
from sglang_gdn_cache.engine.scheduler.slot_parts import SlotParts
from sglang_gdn_cache.engine.scheduler.tiers.cache import TieredCache
from sglang_gdn_cache.engine.scheduler.usage import Pools
from sglang_gdn_cache.kernels import Restorer

logger = logging.getLogger(__name__)


def build_cache(ctx: TreeCacheBuildContext) -> GdnRadixCache:
    """The factory behind `--radix-cache-backend gdn`."""
    _check_hooks()
    allocator, model = ctx.params.token_to_kv_pool_allocator, ctx.model_config
    if not ctx.is_hybrid_ssm or allocator.state is None:
        raise ValueError(f"This model has no linear-attention layers. Drop {ENABLE_FLAG}.")
    slots, layers = allocator.state_slots.schedulable_available_size(), allocator.state.layer_map
    _check_pool(allocator.state, slots)
    markers = Markers.learn(ctx.tp_worker.tokenizer, get_serving().chat_template)
    scan_chunk = getattr(model.hf_text_config, "mamba_chunk_size", 1)
    parts = SlotParts.of(allocator.state)
    cache = create_cache(ctx, markers, prefill.cuts(model) or parts.has_unknown, scan_chunk)
    require_events(cache.settings.block_events, get_observability().kv_events_config)
    if cache.settings.prefill_ahead and not markers.user:
        raise ValueError(
            f"{flag_of('prefill_ahead')} needs a chat template whose messages open with special "
            "tokens. Give one as a Jinja file with --chat-template, or drop the flag."
        )
    if not cache.config.cuts:
        parts.warm_up_snapshots(model.dtype)
    restorer = Restorer(parts.tensors, allocator.state.pool.clear_slots)
    cache.states.restorer = restorer
    cache.states.layers, cache.states.windows = len(layers), len(parts.windows)
    cache.ranks.require_agreement(_facts(cache))
    max_running = ctx.tp_worker.model_runner.max_running_requests
    pools = Pools(allocator, restorer.slot_bytes, max_running)
    if ctx.params.enable_metrics:
        cache.metrics = metrics_of_this_rank(pools)
        cache.report_metrics()
    logger.info(
        "GDN cache: %s; up to %d running requests hold one slot each, and checkpoints have the "
        "rest; %d linear layers; page size %d; %s eviction.",
        _layout(pools, allocator.pools_share_memory),
        pools.max_running,
        len(layers),
        cache.page_size,
        cache.settings.eviction,
    )
    logger.info("GDN cache, prefill: %s", _describe_prefill(model, parts.has_unknown))
    return cache


def create_cache(
    ctx: TreeCacheBuildContext,
    markers: Markers | None = None,
    cuts: bool = False,
    scan_chunk: int = 1,
) -> GdnRadixCache:
    """A cache that makes every decision, but copies no state yet. A replay needs no more."""
    cache_class = TieredCache if ctx.enable_hierarchical_cache else GdnRadixCache
    cache = create_unified_radix_cache(ctx, cache_class=cache_class)
    assert isinstance(cache, GdnRadixCache)
    cache.start(_config(cache.settings, ctx.params.page_size, cuts, scan_chunk), markers)
    return cache


def _config(settings: Settings, page_size: int, cuts: bool, scan_chunk: int) -> Config:
    # SGLang's interval is short of the scan's chunk when a multimodal config nests that.
    interval = math.lcm(mamba_cache_chunk_size(), scan_chunk)
    # The scan's chunks start where a forward does, so only a hit on their grid keeps the bits.
    bit_for_bit = get_exec().deterministic.enable_deterministic_inference
    speculates = get_spec().speculative_algorithm is not None
    timeouts = [envs.SGLANG_REQ_WAITING_TIMEOUT.get()]
    if get_disagg().disaggregation_mode == "prefill":
        timeouts.append(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())  # The decode server's.
    return Config(
        page=interval if bit_for_bit else page_size,
        snapshot_interval=interval,
        tail_tokens=settings.tail_tokens,
        worthwhile_tokens=settings.split_tokens,
        chunk_tokens=settings.chunk_tokens,
        reply_interval=mamba_track_grid(page_size),
        cuts=cuts,
        eviction=settings.eviction,
        max_waits=settings.max_waits,
        draft_tokens=max_speculative_num_draft_tokens() if speculates else 0,
        # Holding a request back must not be what times it out.
        max_hold=min([settings.max_hold_seconds, *(each / 2 for each in timeouts if each > 0)]),
        max_queued=get_schedule().max_queued_requests,
        restorable_blocks=settings.block_events == "restorable",
        guesses=settings.prefill_ahead,
    )


def _facts(cache: GdnRadixCache) -> Facts:
    """All that a rank finds out for itself, and that its decisions then depend on."""
    markers = asdict(cache.requests.markers)
    options = {flag_of(name): value for name, value in asdict(cache.settings).items()}
    return {
        "The package's version": version("sglang-gdn-cache"),
        **options,
        **{f"The chat template's {name} marker": tokens for name, tokens in markers.items()},
        **{f"The core's {name}": value for name, value in asdict(cache.config).items()},
        "--strip-thinking-cache": get_serving().strip_thinking_cache,
    }


def _describe_prefill(model_config: ModelConfig, has_unknown_parts: bool = False) -> str:
    how = prefill.describe(model_config, has_unknown_parts)
    # SGLang chooses by the card as well as by the flags: on an H100, FlashInfer for prefill.
    if (kernels := get_model().linear_attn_backends) is not None:
        how += f"; {kernels.prefill.value} kernels ({kernels.decode.value} in decode)"
    return f"{how}."


def _layout(pools: Pools, shared: bool) -> str:
    slot, kv = f"{pools.slot_bytes / 1e6:.2f} MB", f"{pools.kv_bytes / 1e6:.1f} MB"
    if not shared:
        return f"{pools.slots} slots of {slot}, beside {kv} of KV"
    return (
        f"{kv} shared by KV and slots; a slot takes {slot}, as "
        f"{pools.slot_bytes // pools.token_bytes} tokens do, so {pools.slots} fit with no KV"
    )


def _check_hooks() -> None:
    seams.require_match()
    if missing := seams.not_in_force():
        raise RuntimeError(
            f"{ENABLE_FLAG}: these hooks did not take hold: "
            f"{', '.join(seam.target for seam in missing)}. Another plugin may replace them; "
            "run `sglang-gdn-cache doctor`."
        )


def _check_pool(state: StateStorage, slots: int) -> None:
    """Refuse a pool that is too small, or whose state is not all in its slots."""
    if slots < LEAST_SLOTS:
        raise ValueError(
            f"{ENABLE_FLAG} needs at least {LEAST_SLOTS} state slots, one for a request and one "
            f"for a checkpoint, but the pool has {slots}. Raise --max-mamba-cache-size or "
            "--mamba-full-memory-ratio."
        )
    if state.own_state:
        raise ValueError(
            f"{type(state.own_state).__name__} keeps state outside the slot that a restore fills. "
            f"Drop {ENABLE_FLAG}."
        )
