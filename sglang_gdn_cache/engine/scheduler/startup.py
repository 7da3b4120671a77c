"""Building the cache inside a scheduler process."""

import functools
import logging
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import cast

from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.runtime_context import get_model, get_observability, get_serving

from sglang_gdn_cache.core.reporting.repeats import Repeats
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.engine.launch import prefill
from sglang_gdn_cache.engine.launch.limits import LEAST_SLOTS
from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG, flag_of, require_events
from sglang_gdn_cache.engine.scheduler.backports import has_extra_slot_state
from sglang_gdn_cache.engine.scheduler.cache import CuttingCache, GdnRadixCache
from sglang_gdn_cache.engine.scheduler.events import CheckpointEvents, RestorableEvents
from sglang_gdn_cache.engine.scheduler.metrics import metrics_for
from sglang_gdn_cache.engine.scheduler.ranks import Facts
from sglang_gdn_cache.engine.scheduler.usage import Pools
from sglang_gdn_cache.engine.seams.routing_shapes import EventCache
from sglang_gdn_cache.engine.seams.startup_shapes import (
    BuildContext,
    HybridAllocator,
    LinearKernels,
    ModelConfig,
    StateStorage,
)
from sglang_gdn_cache.kernels import Restorer, snapshots

logger = logging.getLogger(__name__)


def build_cache(ctx: BuildContext) -> GdnRadixCache:
    """The factory behind `--radix-cache-backend gdn`."""
    _check_hooks()
    allocator = cast(HybridAllocator, ctx.params.token_to_kv_pool_allocator)
    if not ctx.is_hybrid_ssm:
        raise ValueError(f"This model has no linear-attention layers. Drop {ENABLE_FLAG}.")
    slots = allocator.state_slots.schedulable_available_size()
    _check_pool(allocator.state, slots)
    cuts = prefill.cuts(ctx.model_config)
    kind: Callable[..., GdnRadixCache] = CuttingCache if cuts else GdnRadixCache
    scan_chunk = getattr(ctx.model_config.hf_text_config, "mamba_chunk_size", 1)
    cache_class = functools.partial(kind, scan_chunk=scan_chunk)
    cache: GdnRadixCache = create_unified_radix_cache(ctx, cache_class=cache_class)
    state = allocator.state.pool.mamba_cache
    if not cuts:
        snapshots.warm_up(state.conv[0], state.temporal, ctx.model_config.dtype)
    restorer = Restorer([*state.conv, state.temporal])
    cache.states.restorer, cache.states.layers = restorer, len(allocator.state.layer_map)
    cache.requests.markers = Markers.learn(ctx.tp_worker.tokenizer, get_serving().chat_template)
    cache.ranks.require_agreement(_facts(cache))
    cache.manager.repeats = Repeats(cache.requests.markers.in_reply)
    cache.pools = Pools(allocator, restorer.slot_bytes)
    cache.metrics = metrics_for(ctx)
    cache.report_metrics()
    _publish_checkpoints(cache)
    running = ctx.tp_worker.model_runner.max_running_requests
    logger.info(
        "GDN cache: %s; up to %d running requests hold one slot each, and checkpoints have the "
        "rest; %d linear layers; page size %d; %s eviction.",
        _layout(cache.pools, allocator.pools_share_memory),
        min(running, slots),
        len(allocator.state.layer_map),
        cache.page_size,
        cache.settings.eviction,
    )
    logger.info("GDN cache, prefill: %s", _describe_prefill(ctx.model_config))
    return cache


def _facts(cache: GdnRadixCache) -> Facts:
    """All that a rank finds out for itself, and that its decisions then depend on."""
    markers = asdict(cache.requests.markers)
    return {
        "The package's version": version("sglang-gdn-cache"),
        **{flag_of(name): value for name, value in asdict(cache.settings).items()},
        **{f"The chat template's {name} marker": tokens for name, tokens in markers.items()},
        **{f"Placement's {name}": value for name, value in asdict(cache.manager.placement).items()},
        "--strip-thinking-cache": get_serving().strip_thinking_cache,
        "The longest hold": cache.overload.max_hold,
    }


def _publish_checkpoints(cache: GdnRadixCache) -> None:
    source, blocks = cast(EventCache, cache), cache.settings.block_events
    require_events(blocks, get_observability().kv_events_config)
    if source.tree_core.kv_events.enabled:
        events = RestorableEvents if blocks == "restorable" else CheckpointEvents
        source.take_events = events(source, cache.manager).take


def _describe_prefill(model_config: ModelConfig) -> str:
    how = prefill.describe(model_config)
    # SGLang chooses by the card as well as by the flags: on an H100, FlashInfer for prefill.
    kernels: LinearKernels | None = get_model().linear_attn_backends
    if kernels is not None:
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
    if slots < LEAST_SLOTS:
        raise ValueError(
            f"{ENABLE_FLAG} needs at least {LEAST_SLOTS} state slots, one for a request and one "
            f"for a checkpoint, but the pool has {slots}. Raise --max-mamba-cache-size or "
            "--mamba-full-memory-ratio."
        )
    if state.own_state or has_extra_slot_state(state.pool):
        raise ValueError(
            "This model keeps more state in a slot than the conv window and the SSM matrix "
            f"that a restore copies. Drop {ENABLE_FLAG}."
        )
