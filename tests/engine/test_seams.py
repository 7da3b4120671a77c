"""The table of seams against SGLang and against the engine."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_gdn_cache import engine
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.scheduler import startup
from sglang_gdn_cache.engine.scheduler.fences import Fences
from sglang_gdn_cache.engine.seams import SEAMS, check
from sglang_gdn_cache.engine.seams.points import POINTS
from sglang_gdn_cache.engine.seams.table import FIELD, Use
from tests.engine.intrusions import intrusions

PACKAGE = Path(engine.__file__).parents[1]
RUN_BATCH = "sglang.srt.managers.scheduler.Scheduler.run_batch"

on_stock = pytest.mark.skipif(seams.patched(), reason="the installed SGLang is patched")


def last(target, parts=1):
    return ".".join(target.split(".")[-parts:])


def listed(*uses):
    return {last(seam.target) for seam in SEAMS if seam.use in uses}


@functools.cache
def nodes_in(folder):
    trees = (ast.parse(path.read_text()) for path in (PACKAGE / folder).rglob("*.py"))
    return [node for tree in trees for node in ast.walk(tree)]


def unlisted(nodes):
    """The private names that `nodes` use, and the fields that they write, if not our own."""
    ours = set()
    for node in [*nodes_in("core"), *nodes_in("engine")]:
        if isinstance(node, ast.ClassDef):
            for statement in node.body:
                ours.add(getattr(statement, "name", None))
                ours.add(getattr(getattr(statement, "target", None), "id", None))
        elif is_store(node) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
    private, written = set(), set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            (written if is_store(node) else private).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("sglang."):
            private.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            private.update(a.value for a in node.args[1:2] if isinstance(a, ast.Constant))
    private = {name for name in private if re.match("_[^_]", name)} - listed(*Use)
    # What we keep on SGLang's objects is named gdn*.
    written = {name for name in written if not name.startswith("gdn")}
    return (private | (written - listed(Use.WRITTEN, Use.REPLACED))) - ours


def is_store(node):
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)


def overrides():
    """Each name that a class of the engine defines over one of SGLang's."""
    found = set()
    for info in pkgutil.walk_packages(engine.__path__, f"{engine.__name__}."):
        if info.name.endswith(".extension"):
            continue
        for _, cls in inspect.getmembers(importlib.import_module(info.name), inspect.isclass):
            ours = [c for c in cls.__mro__ if c.__module__.startswith("sglang_gdn_cache.")]
            theirs = [c for c in cls.__mro__ if c.__module__.startswith("sglang.")]
            for name in {name for c in ours for name in vars(c)} if theirs else ():
                is_bookkeeping = re.match("__(?!init)|_abc|_is_protocol", name)
                if hasattr(theirs[0], name) and not is_bookkeeping:
                    found.add(f"{theirs[0].__name__}.{name}")
    return found


def test_every_seam_is_in_sglang_with_its_signature():
    assert seams.mismatches() == []


@on_stock
def test_the_table_lists_exactly_what_our_subclasses_override():
    assert overrides() == {last(s.target, 2) for s in SEAMS if s.use is Use.OVERRIDDEN}


def test_the_table_lists_every_private_name_used_and_every_field_written():
    assert unlisted(nodes_in("engine")) == set()


def test_that_search_finds_a_new_contact():
    source = "from sglang.srt.x import _A\nx._b()\ngetattr(x, '_c', 0)\nbatch.d = 1\nx.public()"
    assert unlisted(list(ast.walk(ast.parse(source)))) == {"_A", "_b", "_c", "d"}


def test_the_table_lists_nothing_that_the_engine_has_stopped_using():
    used = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes_in("engine")}
    by_name = (node for node in nodes_in("engine") if isinstance(node, ast.Call))
    used |= {
        ast.unparse(c.args[1]).strip("'")
        for c in by_name
        if ast.unparse(c.func) == "getattr" and c.args[1:]
    }
    assert listed(Use.REPLACED, Use.CALLED, Use.WRITTEN, Use.READ) - used == set()


@on_stock
def test_installing_wraps_the_listed_targets_and_nothing_else():
    seams.install()
    seams.install()
    assert intrusions() == sorted(seam.target for seam in SEAMS if seam.use is Use.WRAPPED)
    assert not Scheduler.run_batch.__wrapped__.__code__.co_filename.startswith(str(PACKAGE))
    assert seams.not_in_force() == seams.mismatches() == []


def test_the_search_for_our_code_sees_a_method_replaced_on_one_object():
    component = SimpleNamespace(free=Fences().before_copy)
    assert "SimpleNamespace.free" in intrusions(component)


def test_every_extension_point_takes_the_place_of_a_seam():
    assert {point for seam in SEAMS for point in seam.points} == set(POINTS)


def test_a_field_is_found_where_a_method_sets_it_but_not_where_one_only_reads_it():
    scheduler = RUN_BATCH.removesuffix(".run_batch")
    assert check.mismatch(f"{scheduler}.schedule_stream", FIELD) is None
    assert check.mismatch(f"{scheduler}.forward_mode", FIELD) == "is missing"


def test_a_missing_module_class_or_field_is_reported_not_raised():
    for target in ("sglang.srt.gone.f", "sglang.srt.managers.req.Gone.f", f"{RUN_BATCH}_gone"):
        assert check.mismatch(target, FIELD).startswith("is missing")


@on_stock
def test_a_partly_applied_series_stops_the_server(monkeypatch):
    monkeypatch.setattr(check, "patched", lambda: True)
    with pytest.raises(ValueError, match=r"(?s)before_launch is missing.*Apply all of patches/"):
        startup.build_cache(None)


@on_stock
class TestAnotherPlugin:
    @pytest.fixture
    def add_hook(self, monkeypatch):
        seams.install()
        monkeypatch.setattr(Scheduler, "run_batch", Scheduler.run_batch)
        monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
        monkeypatch.setattr(HookRegistry, "_patched", set())

        def add(kind):
            HookRegistry.register(RUN_BATCH, lambda *_, **__: None, kind)
            HookRegistry.apply_hooks()

        return add

    def test_may_wrap_our_wrapper(self, add_hook):
        add_hook(HookType.BEFORE)
        assert seams.not_in_force() == seams.mismatches() == []

    def test_stops_the_server_if_it_replaces_our_wrapper(self, add_hook):
        add_hook(HookType.REPLACE)
        with pytest.raises(RuntimeError, match=f"did not take hold: {RUN_BATCH}\\. Another"):
            startup.build_cache(None)

    def test_stops_the_server_if_it_assigns_over_our_wrapper(self, add_hook):
        Scheduler.run_batch = inspect.unwrap(Scheduler.run_batch)
        with pytest.raises(RuntimeError, match=f"did not take hold: {RUN_BATCH}\\. Another"):
            startup.build_cache(None)
