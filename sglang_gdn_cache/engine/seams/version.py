"""The SGLang release that the seams were written against."""

from packaging.version import Version

SUPPORTED = "1.0.1"


def installed_version() -> str:
    """That of the code which is imported. With a fork on the path, pip's record is another's."""
    import sglang

    return str(sglang.__version__)


def is_supported(version: str) -> bool:
    """A local suffix, as in a fork's 1.0.1+gdn, makes no difference."""
    return Version(version).public == SUPPORTED
