"""Reads a file that holds one JSON object."""

import json
from pathlib import Path
from typing import Any

from sglang_gdn_cache.replay import LFS_ADVICE, LFS_POINTER

_MAX_BYTES = 16 << 20


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises OSError, or a ValueError that names the cause."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
    if data.startswith(LFS_POINTER):
        raise ValueError(LFS_ADVICE)
    if not data.strip():
        raise ValueError("it is empty")
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found
