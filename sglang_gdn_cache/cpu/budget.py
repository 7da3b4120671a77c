"""The memory that the pools get on a CPU. The launcher reads it too: import little here."""

import math
import os

VARIABLE = "SGLANG_GDN_CPU_POOL_MB"


def configured_mb() -> float | None:
    """None if the variable is not set. Raises a `ValueError` that names a bad value."""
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
