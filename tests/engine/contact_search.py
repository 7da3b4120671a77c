"""Finds the engine's contacts with SGLang from its code alone, without reading any declaration.

mypy says whose member each attribute is, so a name that we and SGLang both have hides nothing.
"""

import ast
import functools
import inspect
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mypy import build, nodes, types
from mypy.main import process_options
from mypy.server.subexpr import get_subexpressions

from sglang_gdn_cache import engine
from sglang_gdn_cache.engine.seams.declarations import sglang_base, subclasses

ENGINE = Path(engine.__file__).parent
_UNKNOWN = "an object of unknown type"


@functools.cache
def overrides():
    """Each of our functions and properties that stands over a member of SGLang's."""
    return {
        (member, name)
        for cls in subclasses()
        for name, member in vars(cls).items()
        if isinstance(member, property)
        or (inspect.isfunction(member) and not name.startswith("__"))
        if hasattr(sglang_base(cls), name) or name in _fields_of(sglang_base(cls))
    }


def _fields_of(cls):
    return set(re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(cls)))


@dataclass(frozen=True)
class Accesses:
    """The members of SGLang's that the engine writes, and the private ones that it touches.

    Each is named by the class or module that defines it.
    """

    found: dict
    """For each module, pairs of "written" or "private" and a full name."""
    members: dict
    """For each of SGLang's classes, the full names of its members, inherited ones included."""

    def definition(self, owner, name):
        """The full name under which SGLang defines the member `name` of `owner`."""
        if inspect.ismodule(owner):
            return f"{owner.__name__}.{name}"
        cls = f"{owner.__module__}.{owner.__name__}"
        return self.members[cls].get(name, f"{cls}.{name}")


def accesses(planted):
    """Searches the engine, with code added to one module: `planted` is its name and that code.

    mypy runs in a process of its own. Its heap of gigabytes would stay in pytest's, where every
    later collection, and the exit, would have to visit it.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as child:
        return child.submit(_search, planted).result()


def _search(planted):
    sources, options = process_options([str(ENGINE)])
    options.incremental, options.preserve_asts, options.export_types = False, True, True
    for source in sources:
        extra = planted[1] if source.module == planted[0] else ""
        source.text = Path(source.path).read_text() + extra
    texts = {source.module: source.text for source in sources}
    analysis = _Analysis(build.build(sources, options))
    found = {module: set(analysis.contacts(module, text)) for module, text in texts.items()}
    return Accesses(found, dict(analysis.members()))


class _Analysis:
    """What mypy has inferred about the engine and about the classes of SGLang's that it uses."""

    def __init__(self, result):
        self._result = result

    def members(self):
        for module in self._result.files.values():
            for symbol in module.names.values():
                info = symbol.node
                if isinstance(info, nodes.TypeInfo) and info.fullname.startswith("sglang."):
                    names = {name for base in info.mro for name in base.names}
                    defined = {name: at for name in names if (at := _defined_at(info.mro, name))}
                    yield info.fullname, defined

    def contacts(self, module, text):
        tree = ast.parse(text)
        stores = {_span(node) for node in _stored_attributes(tree)}
        for each in get_subexpressions(self._result.files[module]):
            if isinstance(each, nodes.MemberExpr | nodes.SuperExpr):
                is_store = (each.line, each.column, each.name) in stores
                if is_store or _is_private(each.name):
                    use = "written" if is_store else "private"
                    yield from ((use, name) for name in self._foreign(each, is_store))
        for node in ast.walk(tree):
            yield from (("private", name) for name in _private_by_string(node))
        for name, symbol in self._result.files[module].names.items():
            if isinstance(info := symbol.node, nodes.TypeInfo) and info.module_name == module:
                for field in _class_fields(tree, name):
                    if target := _defined_at(info.mro[1:], field):
                        yield "written", target

    def _foreign(self, access, is_store):
        if isinstance(access, nodes.SuperExpr):
            return filter(None, [_defined_at(access.info.mro[1:], access.name)])
        receiver = getattr(access.expr, "node", None)
        if isinstance(receiver, nodes.MypyFile):
            return [f"{receiver.fullname}.{access.name}"] * receiver.fullname.startswith("sglang.")
        found = []
        for info in _classes(self._result.types.get(access.expr)):
            if info is None:
                found.append(f"{_UNKNOWN}.{access.name}")
            elif target := _defined_at(info.mro, access.name):
                found.append(target)
            # What we keep on SGLang's objects is named gdn. Any other new field is a contact.
            elif info.fullname.startswith("sglang.") and access.name != "gdn":
                found.append(f"{info.fullname}.{access.name}")
        return found


def _defined_at(mro, name):
    """The first of SGLang's classes in `mro` that has `name`, with that name."""
    bases = (base for base in mro if base.fullname.startswith("sglang.") and name in base.names)
    return next((f"{base.fullname}.{name}" for base in bases), None)


def _classes(kind):
    """The classes that a value may have, with None for an unknown one."""
    match kind := types.get_proper_type(kind):
        case types.UnionType():
            return [info for item in kind.items for info in _classes(item)]
        case types.Instance():
            return [kind.type]
        case types.TupleType():
            return [kind.partial_fallback.type]
        case types.FunctionLike() if kind.is_type_obj():
            return [kind.type_object()]
        case types.NoneType():
            return []
    return [None]


def _is_private(name):
    return name.startswith("_") and not name.startswith("__")


def _span(attribute):
    return attribute.lineno, attribute.col_offset, attribute.attr


def _stored_attributes(tree):
    """`a.b = x` writes `b`, and so does `a.b[i] = x`."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute):
                yield target


def _class_fields(tree, name):
    (cls,) = (n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == name)
    return [each.targets[0].id for each in cls.body if isinstance(each, ast.Assign)]


def _private_by_string(node):
    if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang."):
        yield from (f"{node.module}.{a.name}" for a in node.names if _is_private(a.name))
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
        name = getattr(node.args[1], "value", None)
        if isinstance(name, str) and _is_private(name):
            yield f"{_UNKNOWN}.{name}"
