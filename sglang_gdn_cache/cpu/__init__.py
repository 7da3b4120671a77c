"""An SGLang platform for hosts without an accelerator, and small models to serve on it.

Torch stand-ins replace SGLang's GDN, KDA, Mamba2 and attention kernels, and keep their contracts,
hazards included. An extend reads a slot's SSM state even when the slot is cold. Chunk states are
rounded to the activations' dtype. A speculative step overwrites the convolution window until it is
committed. tests/cpu/ compares the stand-ins with `transformers`, and with SGLang's kernels where
those run in Triton's interpreter.

Restore and snapshots run in torch, from the same tables as on a GPU. Streams and events do nothing.
"""

from sglang_gdn_cache.cpu import early_plugins

# The functions with which SGLang detects a device that it supports itself.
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
    """Return the name of our platform class, or None if SGLang has another device or platform.

    A plugin's platform takes precedence even over CUDA, so this one must decline by itself.
    """
    from sglang.srt import platforms

    early_plugins.register()
    if any(getattr(platforms, probe)() for probe in _DEVICE_PROBES) or _another_activates():
        return None
    return "sglang_gdn_cache.cpu.platform:TorchCpuPlatform"


def _another_activates() -> bool:
    """Return whether another package's platform activates.

    SGLang stops if two platforms activate, unless SGLANG_PLATFORM has chosen one.
    """
    from sglang.srt.environ import envs
    from sglang.srt.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    if envs.SGLANG_PLATFORM.get():
        return False
    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()
    return any(other() is not None for other, _ in plugins if other is not activate)
