"""The memory that GPUs have left for KV and states."""

import re

from sglang_gdn_cache.replay import ReplayError

# In GB, as their makers name them.
GPUS = {
    "a100-40gb": 40,
    "a100": 80,
    "b200": 180,
    "h20": 96,
    "h100": 80,
    "h200": 141,
    "l4": 24,
    "l40s": 48,
    "mi300x": 192,
}
# The rest goes to activations and CUDA graphs. SGLang calls this --mem-fraction-static.
STATIC_FRACTION = 0.85


def memory_of(gpu: str, count: int, weight_bytes: int | None) -> int:
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    name = next((name for name in GPUS if set(name.split("-")) <= set(words)), None)
    if name is None:
        raise ReplayError(f"--gpu {gpu!r} is not one of {', '.join(GPUS)}. Give --memory instead.")
    if weight_bytes is None:
        raise ReplayError("The model's folder has no .safetensors files to weigh. Give --weights.")
    stated = [int(word[:-2]) for word in words if re.fullmatch(r"\d{1,4}gb", word)]
    usable = round((stated or [GPUS[name]])[0] * 1e9 * count * STATIC_FRACTION)
    if usable <= weight_bytes:
        raise ReplayError(
            f"The weights take {weight_bytes / 1e9:g} GB, and {count} x {name} can give "
            f"{usable / 1e9:g} GB. Raise --gpus, or give --weights if they are quantized."
        )
    return usable - weight_bytes
