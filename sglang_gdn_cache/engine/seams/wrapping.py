"""Puts the functions that are declared with `@wraps` in place.

The launcher's hooks go through SGLang's `HookRegistry`. The others cannot: they are wanted only
with the flag, which is parsed after the registry has applied its hooks, and it applies none later
to a function that another plugin has hooked. It would also just log a hook that fails to apply.
"""

import functools
import inspect
from collections.abc import Callable

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_gdn_cache.engine.seams.declarations import Seam, Use, decorated, table, uses

_installed: dict[Seam, Callable[..., object]] = {}


def register_launch_hooks() -> None:
    """Give SGLang the hooks of `hooks/launch.py`, which it applies once all plugins have loaded."""
    for seam in decorated:
        if seam.at_launch:
            HookRegistry.register(seam.target, seam.site, HookType.AROUND)


def install() -> None:
    """Wrap each of the other functions, unless that has been done."""
    for seam in _wrapped():
        if seam not in _installed:
            _installed[seam] = _wrap(getattr(seam.owner, seam.name), seam.site)
            setattr(seam.owner, seam.name, _installed[seam])


def not_in_force() -> list[Seam]:
    """The wrappers that were never installed, or that something has since replaced."""
    return [seam for seam in _wrapped() if not _is_in_force(seam) or _is_replaced(seam)]


def _wrapped() -> list[Seam]:
    return [seam for seam in table() if seam.use is Use.WRAPPED and not seam.at_launch]


def _wrap(original: Callable[..., object], hook: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return hook(original, *args, **kwargs)

    return wrapper


def _is_in_force(seam: Seam) -> bool:
    ours = _installed.get(seam)
    return inspect.unwrap(getattr(seam.owner, seam.name), stop=lambda f: f is ours) is ours


@uses(HookRegistry, "_hooks")
def _is_replaced(seam: Seam) -> bool:
    """Find another plugin's REPLACE hook, which has our wrapper as `__wrapped__` but skips it."""
    return any(kind is HookType.REPLACE for kind, *_ in HookRegistry._hooks.get(seam.target, ()))
