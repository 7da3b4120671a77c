"""The two ways in: wrapping a stock SGLang, or the extension points of a patched one."""

import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from sglang_gdn_cache.engine.seams.points import EXTENSION_MODULE
from sglang_gdn_cache.engine.seams.table import SEAMS, Seam

_F = TypeVar("_F", bound=Callable[..., object])

_wrappers: dict[Seam, Callable[..., object]] = {}


@functools.cache
def patched() -> bool:
    """Whether SGLang has the series in patches/. `mismatches` finds a partial one."""
    try:
        return importlib.util.find_spec(EXTENSION_MODULE) is not None
    except ModuleNotFoundError:
        return False


def backport(function: _F) -> _F:
    """Stands in for the method of the same name that patches/ gives its first argument."""
    name = function.__name__

    def method(owner: object, *args: object, **kwargs: object) -> object:
        return getattr(owner, name)(*args, **kwargs)

    return cast(_F, method) if patched() else function


def install(seams: Iterable[Seam] = SEAMS) -> None:
    """Wrap each target that has a hook, once. A patched SGLang needs none that has a point."""
    for seam in _to_wrap(seams):
        if seam in _wrappers:
            continue
        owner, name = locate(seam.target)
        found = inspect.getattr_static(owner, name)
        is_descriptor = isinstance(found, classmethod | staticmethod)
        wrapper = _wrap(found.__func__ if is_descriptor else found, pkgutil.resolve_name(seam.hook))
        setattr(owner, name, type(found)(wrapper) if is_descriptor else wrapper)
        _wrappers[seam] = wrapper


def not_in_force(seams: Iterable[Seam] = SEAMS) -> list[Seam]:
    """The wrappers that were never installed, or that something has since replaced."""
    return [seam for seam in _to_wrap(seams) if not _in_force(seam)]


def locate(target: str) -> tuple[object, str]:
    """The module or class that holds `target`, and its name there."""
    path, _, name = target.rpartition(".")
    return pkgutil.resolve_name(path), name


def _to_wrap(seams: Iterable[Seam]) -> list[Seam]:
    return [seam for seam in seams if seam.hook and not (patched() and seam.points)]


def _in_force(seam: Seam) -> bool:
    if seam not in _wrappers or _replaced_by_a_plugin(seam):
        return False
    current = getattr(*locate(seam.target))
    ours = _wrappers[seam]
    return inspect.unwrap(getattr(current, "__func__", current), stop=lambda f: f is ours) is ours


def _replaced_by_a_plugin(seam: Seam) -> bool:
    """SGLang's REPLACE hook names our wrapper as its `__wrapped__`, yet never calls it."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    return any(kind is HookType.REPLACE for kind, *_ in HookRegistry._hooks.get(seam.target, ()))


def _wrap(original: Callable[..., object], hook: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return hook(original, *args, **kwargs)

    return wrapper
