"""An SGLang platform for hosts without an accelerator, and small models to serve on it."""

from sglang_gdn_cache.cpu import early_plugins

# The questions that SGLang asks to find a device of its own.
_DEVICE_PROBES = (
    "_is_cuda_available",
    "_is_rocm_available",
    "_is_npu_available",
    "_is_xpu_available",
    "_is_musa_available",
    "_is_mps_available",
    "_is_mlu_available",
    "_is_cpu_available",
    "is_sail_available",
)

# Our attention stands in for this back end, which SGLang allows in every mode.
ATTENTION_BACKEND = "triton"


def activate() -> str | None:
    """Name our platform class, or decline: a plugin's platform outranks even CUDA."""
    from sglang.srt import platforms

    early_plugins.register()
    if any(getattr(platforms, probe)() for probe in _DEVICE_PROBES) or _another_activates():
        return None
    return "sglang_gdn_cache.cpu.platform:TorchCpuPlatform"


def _another_activates() -> bool:
    """SGLang stops if two platforms activate, unless SGLANG_PLATFORM has chosen one."""
    from sglang.srt.environ import envs
    from sglang.srt.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    if envs.SGLANG_PLATFORM.get():
        return False
    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()
    return any(other() is not None for other, _ in plugins if other is not activate)
