"""The engine reaches the core only through the manager's methods and the records of `core`."""

import ast
import inspect
import os
import sys
from pathlib import Path

import pytest

from sglang_gdn_cache import core, engine
from sglang_gdn_cache.core import Manager
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from tests.engine.tiered import open_tiers
from tests.races.rig import text
from tests.races.scenarios import eventful, play

CORE, ENGINE = (os.path.dirname(module.__file__) + os.sep for module in (core, engine))
METHODS = {n for n, m in vars(Manager).items() if inspect.isfunction(m) and not n.startswith("_")}


def trespasses(source):
    """What `source` takes from the core, other than its exports, its ports and `METHODS`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (a.name for a in node.names if a.name.startswith(core.__name__))
            case ast.ImportFrom(module="sglang_gdn_cache"):
                yield from (a.name for a in node.names if a.name == "core")
            case ast.ImportFrom(module=core.__name__):
                yield from (a.name for a in node.names if a.name not in core.__all__)
            case ast.ImportFrom(module=name) if name.startswith(core.__name__):
                yield from [name] * (name != f"{core.__name__}.ports")
            case ast.Attribute(value=ast.Attribute(attr="manager"), attr=name):
                yield from [name] * (name not in METHODS)


def test_the_engines_code_names_nothing_else():
    assert [t for path in Path(ENGINE).rglob("*.py") for t in trespasses(path.read_text())] == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from sglang_gdn_cache.core.catalog import Catalog", "sglang_gdn_cache.core.catalog"),
        ("from sglang_gdn_cache.core import saves", "saves"),
        ("self.tree_cache.manager.saves.borrowed", "saves"),
    ],
)
def test_a_planted_trespass_is_found(source, found):
    assert list(trespasses(source)) == [found]


@pytest.fixture
def entered(monkeypatch):
    """The core's functions that the engine calls, and the manager's attributes that it reads."""
    names = set()

    def note_call(frame, event, _):
        is_ours = event == "call" and frame.f_code.co_filename.startswith(CORE)
        if is_ours and frame.f_back.f_code.co_filename.startswith(ENGINE):
            names.add(frame.f_code.co_qualname)

    def note_read(manager, name):
        if name not in METHODS and sys._getframe(1).f_code.co_filename.startswith(ENGINE):
            names.add(f"the attribute {name}")
        return object.__getattribute__(manager, name)

    monkeypatch.setattr(Manager, "__getattribute__", note_read, raising=False)
    sys.setprofile(note_call)
    yield lambda: {name for name in names if name.partition(".")[0] not in core.__all__}
    sys.setprofile(None)


def test_traffic_enters_by_no_other_way(entered, tmp_path):
    play(eventful(), checked=False)
    with open_tiers(folder=tmp_path) as tiers:
        tiers.flood(6)
        assert tiers.ask(text(500, 1000))["restored"]
    assert entered() == set()


def test_a_reach_through_the_manager_is_seen_in_traffic(entered, monkeypatch):
    source = "def after_launch(self, batch): door = self.manager; door.steps.launched()"
    exec(compile(source, f"{ENGINE}planted.py", "exec"), space := {})
    monkeypatch.setattr(GdnRadixCache, "after_launch", space["after_launch"])
    play(eventful(), checked=False)
    assert entered() == {"the attribute steps", "Steps.launched"}
