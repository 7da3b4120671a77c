"""The SGLang release that the seams were written against."""

from packaging.version import Version

SUPPORTED = "1.0.1"


def installed_version() -> str:
    """That of the code which is imported. With a fork on the path, pip's record is another's."""
    import sglang

    return str(sglang.__version__)


def is_supported(version: str) -> bool:
    """A post-release only repackages its release, and a local suffix names a fork of it.

    Either must still match every seam. Any other release could have a flag that touches states.
    """
    found = Version(version)
    return found.base_version == SUPPORTED and not found.is_prerelease
