"""Compares the seams with the SGLang that is installed.

It sees that each name is there, and that a wrapper or an override takes the parameters of what it
stands in for. mypy checks every other call against SGLang's source, and tests see who calls what.
"""

import inspect
from collections.abc import Callable
from inspect import Parameter

from sglang_gdn_cache.engine.seams.declarations import Owner, Seam, Use, table
from sglang_gdn_cache.engine.version import SUPPORTED

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def require_match() -> None:
    """Raise ValueError, naming each difference, unless SGLang fits every seam."""
    try:
        found = mismatches()
    except ImportError as error:
        found = [str(error)]
    if found:
        raise ValueError(
            "This SGLang is not as sglang-gdn-cache expects:\n  "
            + "\n  ".join(found)
            + f"\nInstall an unmodified SGLang {SUPPORTED}, and run `sglang-gdn-cache doctor`."
        )


def mismatches() -> list[str]:
    return [f"{seam.target} {how}" for seam in table() if (how := mismatch(seam))]


def mismatch(seam: Seam) -> str | None:
    """How SGLang differs from what `seam` expects, if it does."""
    if seam.use in (Use.WRITTEN, Use.PRIVATE) or isinstance(seam.site, property):
        return None if _has_member(seam.owner, seam.name) else "is missing"
    if (member := inspect.getattr_static(seam.owner, seam.name, None)) is None:
        return "is missing"
    member = getattr(member, "__func__", member)
    if not callable(member):
        return "is no longer a function"
    # A wrapper's first parameter is the function that it wraps.
    ours, theirs = _parameters(seam.site)[seam.use is Use.WRAPPED :], _parameters(member)
    if theirs and theirs[0].name in ("self", "cls"):
        ours, theirs = ours[1:], theirs[1:]
    if _fits(ours, theirs):
        return None
    return f"takes {inspect.Signature(theirs)}, not {inspect.Signature(ours)}"


def _parameters(function: Callable[..., object]) -> list[Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=Parameter.empty) for parameter in parameters]


def _fits(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    """Whether the parameters that we name are SGLang's first ones, and we pass any others on."""
    named = [parameter for parameter in ours if parameter.kind not in _VARIADIC]
    return theirs[: len(named)] == named and (len(named) < len(ours) or named == theirs)


def _has_member(owner: Owner, name: str) -> bool:
    """An instance's field counts if its class annotates it, or has a method that names it."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(cls)
        or any(name in inspect.unwrap(method).__code__.co_names for method in _methods(cls))
        for cls in getattr(owner, "__mro__", ())
    )


def _methods(cls: type) -> list[Callable[..., object]]:
    return [member for member in vars(cls).values() if inspect.isfunction(member)]
