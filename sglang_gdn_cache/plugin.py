"""SGLang's entry into the package. It runs in every process of a server, with or without us."""

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import flags, settings
from sglang_gdn_cache.engine.seams.startup_shapes import BuildContext

_ARGS = "sglang.srt.server_args"


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # The flags come first, so that they can explain themselves even on a wrong SGLang.
    if seams.patched():
        _register_extension()
    else:
        seams.install(seam for seam in seams.SEAMS if seam.always)
        # SGLang's own hooks also reach a module that has imported the function by name.
        HookRegistry.register(
            f"{_ARGS}.translate_renamed_kwargs", flags.from_keywords, HookType.BEFORE
        )

    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    from sglang_gdn_cache.engine.launch import resolution

    register_resolution_hook("validate_prefill_decode_interval")(resolution.before_the_model)
    register_resolution_hook("handle_model_specific_adjustments")(resolution.with_the_model)
    register_resolution_hook("validate_training_free_loop")(resolution.at_the_end)
    HookRegistry.register(
        f"{_ARGS}.ServerArgs.check_server_args", resolution.at_launch, HookType.BEFORE
    )
    register_radix_cache_backend(settings.BACKEND, _build_cache)
    if settings.enabled():
        seams.install()


def _register_extension() -> None:
    from sglang.srt.mem_cache.extension import register_radix_cache_extension

    from sglang_gdn_cache.engine.extension import GdnExtension

    register_radix_cache_extension(settings.BACKEND, GdnExtension())


def _build_cache(ctx: BuildContext) -> object:
    from sglang.srt.mem_cache.registry import default_radix_cache_factory
    from sglang.srt.runtime_context import get_disagg

    from sglang_gdn_cache.engine.scheduler.startup import build_cache

    if settings.only_decodes(get_disagg().disaggregation_mode):
        return default_radix_cache_factory(ctx)
    return build_cache(ctx)
