"""What the table says of each seam."""

from dataclasses import dataclass
from enum import StrEnum

FIELD = "a field"
"""The signature of a field or property, of which only the presence is checked."""


class Use(StrEnum):
    WRAPPED = "wrapped"
    REPLACED = "replaced on one object"
    OVERRIDDEN = "overridden"
    CALLED = "called"
    WRITTEN = "written"
    READ = "read"


@dataclass(frozen=True)
class Seam:
    use: Use
    target: str
    signature: str
    """As `check.signature_of` writes it."""
    why: str
    upstream: str
    """The change to SGLang that would remove the seam."""
    points: tuple[str, ...] = ()
    """The extension points that take its place on a patched SGLang."""
    hook: str = ""
    """For a wrapped target: `module:function`, called as `hook(original, *args, **kwargs)`."""
    always: bool = False
    """Wrapped without the flag too."""
