"""SGLang's entry into the package. It runs in every process of a server, with or without us."""

from typing import TYPE_CHECKING

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.hooks import launch  # noqa: F401 (declares the launcher's hooks)
from sglang_gdn_cache.engine.launch import settings

if TYPE_CHECKING:
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext


def register() -> None:
    # The flags come first, so that they can explain themselves even on a wrong SGLang.
    seams.register_launch_hooks()

    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    from sglang_gdn_cache.engine.launch import resolution

    register_resolution_hook("validate_prefill_decode_interval")(resolution.before_the_model)
    register_resolution_hook("handle_model_specific_adjustments")(resolution.with_the_model)
    register_resolution_hook("validate_training_free_loop")(resolution.at_the_end)
    register_radix_cache_backend(settings.BACKEND, _build_cache)
    if settings.enabled():
        seams.install()


def _build_cache(ctx: "TreeCacheBuildContext") -> "BasePrefixCache":
    from sglang.srt.mem_cache.registry import default_radix_cache_factory
    from sglang.srt.runtime_context import get_disagg

    from sglang_gdn_cache.engine.scheduler.startup import build_cache

    if settings.only_decodes(get_disagg().disaggregation_mode):
        return default_radix_cache_factory(ctx)
    return build_cache(ctx)
