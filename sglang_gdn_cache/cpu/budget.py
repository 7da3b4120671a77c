"""The pools' memory budget on a CPU. The launcher imports this module, so keep it light."""

import math
import os

VARIABLE = "SGLANG_GDN_CPU_POOL_MB"


def configured_mb() -> float | None:
    """Return SGLANG_GDN_CPU_POOL_MB, or None if it is unset. Raises ValueError if it is bad."""
    text = os.environ.get(VARIABLE)
    if not text:
        return None
    try:
        megabytes = float(text)
    except ValueError:
        megabytes = math.nan
    if not 1 <= megabytes < math.inf:
        raise ValueError(
            f"{VARIABLE} must be a number of MiB with no unit, at least 1; got {text!r}"
        )
    return megabytes
