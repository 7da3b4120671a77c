"""An SGLang platform for hosts without an accelerator, and small models to serve on it."""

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


def activate() -> str | None:
    """Name our platform class, or decline: a plugin's platform outranks even CUDA."""
    from sglang.srt import platforms

    if any(getattr(platforms, probe)() for probe in _DEVICE_PROBES):
        return None
    return "sglang_gdn_cache.cpu.platform:TorchCpuPlatform"
