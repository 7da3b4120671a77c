"""Our part in SGLang's resolution of its settings, which runs once, before any process starts."""

from collections.abc import Callable

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import limits, modes, settings
from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.launch.flags import require_supported_sglang

Step = Callable[[Arguments], None]

# Keeps the kernels' snapshot paths, paging and the overlap scheduler available.
_STRATEGY = {"mamba_radix_cache_strategy": "extra_buffer"}
# Each leads a model to the same attention kernels and pages, without the other's restrictions.
_SAME_DEFAULTS = {"no_buffer": "auto", "extra_buffer_lazy": "extra_buffer"}
_BEFORE_THE_MODEL = {
    # Decode saves by our own copy. A decode graph must never see a snapshot mask: it would keep it.
    "disable_mamba_decode_tracking": True,
    # Lifts the cap of one state per path.
    "hybrid_cache_checkpoints_level": 3,
    # Without it the OpenAI and Anthropic routes report no cached tokens.
    "enable_cache_report": True,
}
REQUIRED = _STRATEGY | _BEFORE_THE_MODEL
# An attribute of the `ServerArgs` that we have resolved. SGLang pickles it with their fields.
_RESOLVED = "gdn_resolved"


def before_the_model(server_args: Arguments, previous: Step) -> None:
    args: Arguments = resolving_view(server_args)
    ours = args.radix_cache_backend == settings.BACKEND
    settings.set_enabled(ours)
    if ours:
        require_supported_sglang()
        settings.Settings.from_environment()
        modes.refuse(server_args, with_model=False)
        seams.require_match()
        seams.install()
        declare_resolution(server_args, "sglang-gdn-cache", **_required(args))
        vars(server_args)[_RESOLVED] = True
    previous(server_args)


def with_the_model(server_args: Arguments, previous: Step) -> None:
    if settings.enabled():
        modes.refuse(server_args)
    previous(server_args)
    if settings.caches(server_args.disaggregation_mode):
        # Only now: on sm_100 a model's defaults read it, to choose attention kernels and pages.
        declare_resolution(server_args, "sglang-gdn-cache", **_STRATEGY)


def at_the_end(server_args: Arguments, previous: Step) -> None:
    previous(server_args)
    if settings.enabled():
        modes.refuse(server_args)
        modes.warn(server_args)
    if settings.caches(server_args.disaggregation_mode):
        limits.refuse(resolving_view(server_args))


def at_launch(server_args: Arguments) -> None:
    """Turn the cache on or off by the `ServerArgs` that are about to be served.

    They may have been resolved in another process, or before others that select another cache.
    """
    ours = resolving_view(server_args).radix_cache_backend == settings.BACKEND
    if ours and _RESOLVED not in vars(server_args):
        raise ValueError(
            "SGLang resolved these ServerArgs before it had loaded sglang-gdn-cache. If "
            "SGLANG_PLUGINS is set, list gdn_cpu in it beside gdn_cache, on a GPU too. Otherwise "
            "call sglang.srt.plugins.load_plugins() before you use the ServerArgs."
        )
    settings.set_enabled(ours)
    if ours:
        seams.install()


def _required(args: Arguments) -> dict[str, object]:
    if settings.only_decodes(args.disaggregation_mode):
        return {"enable_cache_report": True}
    required: dict[str, object] = dict(_BEFORE_THE_MODEL)
    required |= _in_place_of_tuning(args)
    if args.speculative_algorithm is not None:
        # A verify snapshots only into a slot that we lend, and SGLang refuses the setting.
        del required["disable_mamba_decode_tracking"]
    if args.linear_attn_backend != "triton":
        # SGLang allows snapshots with FlashInfer only when it is named phase by phase.
        required["linear_attn_backend"] = "triton"
        for phase in ("linear_attn_prefill_backend", "linear_attn_decode_backend"):
            required[phase] = getattr(args, phase) or args.linear_attn_backend
    return required


def _in_place_of_tuning(args: Arguments) -> dict[str, object]:
    """Sets aside the flags that only tune what we replace. `modes.warn` reports them."""
    strategy = args.mamba_radix_cache_strategy
    neutral: dict[str, object] = {
        "mamba_radix_cache_strategy": _SAME_DEFAULTS.get(strategy, strategy),
        "mamba_max_states_per_path": -1,
    }
    if args.radix_eviction_policy != "lru":
        neutral |= {"radix_eviction_policy": "lru", "radix_eviction_policy_config": None}
    return neutral
