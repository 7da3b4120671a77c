"""The SGLang release that the seams were written against."""

import importlib.util

from packaging.version import Version

SUPPORTED = "1.0.1"


def installed_version() -> str:
    """The version of the code that is imported, which for a fork may differ from pip's record."""
    import sglang

    return str(sglang.__version__)


def is_supported(version: str) -> bool:
    """Whether `version` is the supported release, a post-release of it, or a fork with a suffix.

    Each must still match every seam. Any other release could have a flag that touches states.
    """
    found = Version(version)
    return found.base_version == SUPPORTED and not found.is_prerelease


def is_patched() -> bool:
    """Whether SGLang has the series in patches/, which makes the flag a field of its settings."""
    from sglang.srt.server_args import ServerArgs

    return hasattr(ServerArgs, "enable_gdn_cache")


def refusal() -> str | None:
    """Why the installed SGLang cannot run the cache, with the remedy. None if it can."""
    if not is_supported(found := installed_version()):
        return (
            f"sglang-gdn-cache works with SGLang {SUPPORTED} and its post-releases, but {found} is "
            f"installed. Install sglang=={SUPPORTED}"
        )
    # Such a fork would call the cache at each step, and so would our wrappers. Reverting the series
    # can leave the package's folder behind, with bytecode alone.
    spec = importlib.util.find_spec("sglang.srt.mem_cache.extension")
    if spec is not None and spec.has_location:
        return (
            "This SGLang has the long patch series of an earlier sglang-gdn-cache. Revert that "
            "series and apply the one that is now in patches/"
        )
    return None
