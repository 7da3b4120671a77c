"""Compares the table with the SGLang that is installed.

It sees names and parameters. A change of meaning shows only in the live tests.
"""

import dis
import inspect
import itertools
from typing import Any

from sglang_gdn_cache.engine.launch.version import SUPPORTED
from sglang_gdn_cache.engine.seams.route import locate, patched
from sglang_gdn_cache.engine.seams.table import FIELD, POINTS, SEAMS


def expected() -> dict[str, str]:
    """The signature of each name that the package relies on, on the route in use."""
    if patched():
        return {seam.target: seam.signature for seam in SEAMS if not seam.points} | POINTS
    return {seam.target: seam.signature for seam in SEAMS}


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
    return None if found == signature else f"is {found}, not {signature}"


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


def signature_of(function: Any) -> str:
    """The parameters, without annotations. A bare `=` marks one that has a default."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else None)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=None", "=")


def _has_field(owner: Any, name: str) -> bool:
    return any(
        name in vars(cls)
        or name in vars(cls).get("__annotations__", ())
        or any(_assigns(member, name) for member in vars(cls).values())
        for cls in inspect.getmro(owner)
    )


def _assigns(member: Any, name: str) -> bool:
    """Whether `member` is a method that sets `self.<name>`, as most constructors do."""
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    if not inspect.isfunction(function) or name not in function.__code__.co_names:
        return False
    ops = (op for op in dis.Bytecode(function) if op.opname != "EXTENDED_ARG")
    return any(
        (store.opname, store.argval) == ("STORE_ATTR", name) and load.argrepr.endswith("self")
        for load, store in itertools.pairwise(ops)
    )
