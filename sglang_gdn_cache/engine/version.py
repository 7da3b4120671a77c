"""The SGLang release that the seams were written against."""

from importlib import metadata

from packaging.version import Version

from sglang_gdn_cache.engine.settings import ENABLE_FLAG

SUPPORTED = "1.0.1"


def require_supported_sglang() -> None:
    found = metadata.version("sglang")
    if Version(found).public != SUPPORTED:
        raise ValueError(
            f"sglang-gdn-cache works with SGLang {SUPPORTED}, but {found} is installed. "
            f"Install sglang=={SUPPORTED}, or drop {ENABLE_FLAG}."
        )
