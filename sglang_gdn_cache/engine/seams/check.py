"""Compares the table and the shapes with the SGLang that is installed.

It sees names, parameters and defaults. Tests see who calls what, and what comes back.
"""

import dis
import inspect
import itertools
import re
from collections.abc import Callable

from sglang_gdn_cache.engine.seams import client_shapes, startup_shapes  # noqa: F401 (SHAPES)
from sglang_gdn_cache.engine.seams.points import POINTS
from sglang_gdn_cache.engine.seams.route import locate, patched
from sglang_gdn_cache.engine.seams.shapes import SHAPES
from sglang_gdn_cache.engine.seams.table import FIELD, SEAMS
from sglang_gdn_cache.engine.seams.version import SUPPORTED

_TAKES = "takes "


def expected() -> dict[str, str]:
    """The signature of each name that the package relies on, on the route in use."""
    if patched():
        return _used() | {s.target: s.signature for s in SEAMS if not s.points} | POINTS
    return _used() | {seam.target: seam.signature for seam in SEAMS}


def _used() -> dict[str, str]:
    """The members of each shape. A method must take the call that its shape describes."""
    used: dict[str, str] = {}
    for protocol, classes in SHAPES.items():
        members = dict.fromkeys(protocol.__annotations__, FIELD)
        for name, member in vars(protocol).items():
            if inspect.isfunction(member) and member.__module__ == protocol.__module__:
                members[name] = _TAKES + signature_of(member)
        used |= {f"{cls}.{name}": shape for cls in classes for name, shape in members.items()}
    return used


def mismatch(target: str, signature: str) -> str | None:
    """How `target` differs from what is expected of it, if it does."""
    try:
        owner, name = locate(target)
    except (ImportError, AttributeError) as error:
        return f"is missing ({error})"
    if signature == FIELD:
        return None if _has_field(owner, name) else "is missing"
    member = inspect.getattr_static(owner, name, None)
    if member is None:
        return "is missing"
    member = getattr(member, "__func__", member)
    found = signature_of(member) if callable(member) else FIELD
    if signature.startswith(_TAKES):
        fits = callable(member) and _takes(member, signature)
        return None if fits else f"is {found}, not one that {signature}"
    return None if found == signature else f"is {found}, not {signature}"


def _takes(function: Callable[..., object], signature: str) -> bool:
    """Whether `function` begins with the parameters of `signature`, and needs no others."""
    ours = re.findall(r"(\w+)(=(?:\(\)|[^,)]*))?", signature.removeprefix(_TAKES))
    theirs = list(inspect.signature(function).parameters.values())
    optional = (p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in theirs[len(ours) :])
    same = (
        p.name == name and default in ("", f"={p.default!r}".replace("=None", "="))
        for p, (name, default) in zip(theirs, ours, strict=False)
    )
    return len(theirs) >= len(ours) and all(same) and all(optional)


def mismatches() -> list[str]:
    differences = {target: mismatch(target, shape) for target, shape in expected().items()}
    return [f"{target} {how}" for target, how in differences.items() if how]


def require_match() -> None:
    if found := mismatches():
        remedy = "Apply all of patches/ to" if patched() else "Install an unmodified"
        raise ValueError(
            "This SGLang is not as sglang-gdn-cache expects:\n  "
            + "\n  ".join(found)
            + f"\n{remedy} SGLang {SUPPORTED}, and run `sglang-gdn-cache doctor`."
        )


def signature_of(function: Callable[..., object]) -> str:
    """The parameters, without annotations. A bare `=` marks a default of None."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare)).replace("=None", "=")


def _has_field(owner: object, name: str) -> bool:
    return isinstance(owner, type) and any(
        name in vars(cls)
        or name in vars(cls).get("__annotations__", ())
        or any(_assigns(member, name) for member in vars(cls).values())
        for cls in inspect.getmro(owner)
    )


def _assigns(member: object, name: str) -> bool:
    """Whether `member` is a method that sets `self.<name>`, as most constructors do."""
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    if not inspect.isfunction(function) or name not in function.__code__.co_names:
        return False
    ops = (op for op in dis.Bytecode(function) if op.opname != "EXTENDED_ARG")
    return any(
        (store.opname, store.argval) == ("STORE_ATTR", name) and load.argrepr.endswith("self")
        for load, store in itertools.pairwise(ops)
    )
