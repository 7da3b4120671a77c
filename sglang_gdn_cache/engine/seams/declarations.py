"""The decorators that declare a seam, and the table that is derived from them.

An override is declared with the standard `@override`. It is a seam even where its name is public,
since after a rename in SGLang it would silently never be called.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from types import ModuleType
from typing import Any, TypeVar

from sglang_gdn_cache import engine

Owner = type | ModuleType
_Site = TypeVar("_Site")


class Use(StrEnum):
    WRAPPED = "wrapped"
    OVERRIDDEN = "overridden"
    WRITTEN = "written"
    PRIVATE = "private"


@dataclass(frozen=True)
class Seam:
    use: Use
    owner: Owner
    """SGLang's class or module, which has the member `name`."""
    name: str
    site: Any
    """Our function, property or class that makes the contact."""
    at_launch: bool = False
    """Whether the member is wrapped in every launcher, with or without the flag."""

    @property
    def target(self) -> str:
        module = f"{self.owner.__module__}." if isinstance(self.owner, type) else ""
        return f"{module}{self.owner.__name__}.{self.name}"

    @property
    def reason(self) -> str:
        return inspect.cleandoc(self.site.__doc__ or "").partition("\n")[0]


decorated: list[Seam] = []
"""The seams that the decorators below have declared, in the modules imported so far."""


def wraps(owner: Owner, *names: str, at_launch: bool = False) -> Callable[[_Site], _Site]:
    """Have SGLang's functions `names` call this one, as `site(original, *args, **kwargs)`."""
    return _declare(Use.WRAPPED, owner, names, at_launch)


def writes(owner: Owner, *names: str) -> Callable[[_Site], _Site]:
    """Declare that this code assigns to the attributes `names` of one of SGLang's objects."""
    return _declare(Use.WRITTEN, owner, names)


def uses(owner: Owner, *names: str) -> Callable[[_Site], _Site]:
    """Declare that this code calls or reads SGLang's private `names`."""
    return _declare(Use.PRIVATE, owner, names)


@functools.cache
def table() -> tuple[Seam, ...]:
    """Every seam. This imports the whole engine, and with it most of SGLang."""
    overrides = [seam for cls in subclasses() for seam in _overrides_of(cls)]
    return (*decorated, *dict.fromkeys(overrides))


def subclasses() -> Iterator[type]:
    """The engine's classes that derive from one of SGLang's."""
    for module in pkgutil.walk_packages(engine.__path__, f"{engine.__name__}."):
        for _, cls in inspect.getmembers(importlib.import_module(module.name), inspect.isclass):
            if cls.__module__ == module.name and sglang_base(cls) is not None:
                yield cls


def sglang_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base.__module__.startswith("sglang.")), None)


def _overrides_of(cls: type) -> Iterator[Seam]:
    """The overrides of `cls`, with those that it inherits from other classes of ours."""
    base = sglang_base(cls)
    for ours in (each for each in cls.__mro__ if each.__module__.startswith(engine.__name__)):
        for name, member in vars(ours).items():
            if base and hasattr(getattr(member, "fget", member), "__override__"):
                yield Seam(Use.OVERRIDDEN, base, name, member)


def _declare(
    use: Use, owner: Owner, names: tuple[str, ...], at_launch: bool = False
) -> Callable[[_Site], _Site]:
    def record(site: _Site) -> _Site:
        decorated.extend(Seam(use, owner, name, site, at_launch) for name in names)
        return site

    return record
