"""Which part of the package may import which, and what the wheel holds."""

import graphlib
import importlib
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import grimp
import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
PACKAGE = "sglang_gdn_cache"

_ENGINE = tuple(
    f"engine.{part}" for part in ("version", "seams", "launch", "frontend", "scheduler", "hooks")
)
MAY_IMPORT = {
    "core": (),
    "affinity": ("core",),
    "kernels": (),
    "cpu": (),
    "engine.version": (),
    "engine.seams": _ENGINE[:1],
    "engine.launch": _ENGINE[:2],
    "engine.frontend": (*_ENGINE[:3], "core", "affinity"),
    "engine.scheduler": (*_ENGINE[:4], "core", "kernels"),
    "engine.hooks": (*_ENGINE[:5], "core", "affinity", "kernels"),
    "plugin": _ENGINE,
    "replay": (*_ENGINE, "core"),
    "harness": ("cpu",),
    "cli": (*_ENGINE, "core", "cpu", "harness", "replay"),
}


@pytest.fixture
def graph():
    """Imports inside functions and under TYPE_CHECKING count too."""
    return grimp.build_graph(PACKAGE, include_external_packages=True, cache_dir=None)


def imports(graph):
    ours = (module for module in graph.modules if module.startswith(f"{PACKAGE}."))
    return {module: graph.find_modules_directly_imported_by(module) for module in ours}


def part_of(module):
    top, *path = module.split(".")
    return ".".join(path[: 2 if path[:1] == ["engine"] else 1]) if top == PACKAGE else top


def forbidden(graph):
    """`engine` itself holds nothing, so anyone may import it."""
    return [
        (module, other)
        for module, others in imports(graph).items()
        for other in others
        if other.partition(".")[0] in (PACKAGE, "testbed", "tests", "benchmarks")
        and part_of(other) not in ("engine", part_of(module), *MAY_IMPORT[part_of(module)])
    ]


def test_imports_point_one_way(graph):
    assert forbidden(graph) == []


@pytest.mark.parametrize(
    ("module", "other"),
    [
        ("core.slots", "engine.launch.settings"),
        ("engine.seams.check", "engine.launch.settings"),
        ("engine.launch.flags", "engine.frontend.hints"),
        ("engine.frontend.hints", "engine.scheduler.cache"),
    ],
)
def test_an_import_the_other_way_is_found(graph, module, other):
    module, other = f"{PACKAGE}.{module}", f"{PACKAGE}.{other}"
    graph.add_import(importer=module, imported=other)
    assert forbidden(graph) == [(module, other)]


def test_there_is_no_cycle_until_one_is_planted(graph):
    graphlib.TopologicalSorter(imports(graph)).prepare()
    graph.add_import(importer=f"{PACKAGE}.core.slots", imported=f"{PACKAGE}.core.manager")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(graph)).prepare()


def test_the_core_imports_only_the_standard_library_and_msgspec(graph):
    used = (others for module, others in imports(graph).items() if part_of(module) == "core")
    assert set(map(part_of, set().union(*used))) - sys.stdlib_module_names == {"core", "msgspec"}


@pytest.mark.heavy
def test_the_cores_tests_pass_without_torch_and_sglang():
    script = "import sys, pytest; sys.modules.update(torch=None, sglang=None); "
    script += "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'tests/core']))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_every_module_serves_the_cache_or_a_command(graph):
    """What only tests and benchmarks use belongs in testbed/."""
    named = ["cli.__main__", "plugin", "cpu.platform"]
    roots = {f"{PACKAGE}.{name}" for name in named}
    roots |= graph.find_children(f"{PACKAGE}.engine.hooks")  # Their decorators install them.
    used = roots.union(*map(graph.find_upstream_modules, roots))
    assert {m for m in imports(graph) if not graph.find_children(m)} - used == set()


@pytest.mark.heavy
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py")))
def test_every_benchmark_finds_what_it_imports(name):
    """mypy does not read them, and most are too long to run here."""
    assert callable(importlib.import_module(f"benchmarks.{name}").main)


def test_the_wheel_holds_the_typed_package_and_its_licence_and_nothing_else(tmp_path):
    (built,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(built) as wheel:
        names = set(wheel.namelist())
        package, info = sorted({name.partition("/")[0] for name in names}, key=len)
        metadata = message_from_bytes(wheel.read(f"{info}/METADATA"))
    assert package == PACKAGE
    assert {f"{PACKAGE}/py.typed", f"{info}/licenses/LICENSE"} <= names
    assert not [name for name in names if "testbed" in name]
    assert metadata["License-Expression"] == "Apache-2.0"
