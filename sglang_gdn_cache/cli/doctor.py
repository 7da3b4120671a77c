"""Check an installation, and a launch line, without starting a server.

The exit status is 1 if anything would stop a server that runs the cache.
"""

import argparse
import contextlib
import functools
import importlib
import io
import json
import os
import pkgutil
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from importlib import metadata

from sglang_gdn_cache import cpu, engine
from sglang_gdn_cache.cpu import budget
from sglang_gdn_cache.engine import version
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.arguments import Arguments

_PACKAGE = "sglang-gdn-cache"
_PLUGIN = "sglang_gdn_cache.plugin:register"
_PLATFORM = "gdn_cpu"


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    status: Status
    topic: str
    subject: str
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        action="store_true",
        help="print every finding as JSON, those that are in order too",
    )
    parser.add_argument(
        "launch",
        nargs="*",
        metavar="LAUNCH_FLAG",
        help="after `--`: the flags of sglang.launch_server, --model-path among them. "
        f"{settings.ENABLE_FLAG} is implied",
    )


def run(args: argparse.Namespace) -> int:
    # Whatever SGLang prints must stay out of the report.
    with contextlib.redirect_stdout(sys.stderr):
        findings = list(_examine(args.launch))
    problems = [finding for finding in findings if finding.status is Status.PROBLEM]
    if args.json:
        print(json.dumps({"ok": not problems, "findings": list(map(asdict, findings))}, indent=2))
    else:
        print(_as_text(findings, problems))
    return 1 if problems else 0


def _examine(launch: Sequence[str]) -> Iterator[Finding]:
    yield from _versions()
    try:
        found = version.installed_version()
    except Exception as error:
        yield _finding("version", "sglang", "", _cannot_import(error))
        return
    problem = version.refusal()
    yield _finding("version", "sglang", found, problem and f"{problem}.")
    broken = False
    # Each stage would only repeat the problems of the one before it.
    for stage in (_modules, _seams, _plugin):
        for finding in stage():
            broken |= finding.status is Status.PROBLEM
            yield finding
        if broken:
            break
    if launch and (broken or problem):
        yield Finding(Status.WARNING, "launch", "flags", "Not checked; fix the problems first.")
    elif launch:
        yield from _modes(launch)
    # Last, since a launch's flags take the place of their variables.
    yield from _variables()


def _finding(topic: str, subject: str, detail: str, problem: str | None = None) -> Finding:
    return Finding(Status.PROBLEM if problem else Status.OK, topic, subject, problem or detail)


def _versions() -> Iterator[Finding]:
    yield _finding("version", "python", platform.python_version())
    for name in (_PACKAGE, "torch", "triton", "transformers"):
        try:
            yield _finding("version", name, metadata.version(name))
        except metadata.PackageNotFoundError:
            yield _finding("version", name, "", "It is not installed.")


def _cannot_import(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "sglang":
        return (
            f"SGLang is not installed. Run `pip install sglang=={version.SUPPORTED}`; without a "
            f"GPU, add --no-deps and install {_PACKAGE}[cpu]."
        )
    return f"SGLang cannot be imported: {error!r}"


def _seams() -> Iterator[Finding]:
    from sglang_gdn_cache.engine import seams

    yield _finding("route", "patches/", "applied" if version.is_patched() else "not applied")
    for seam in seams.table():
        yield _finding("seam", seam.target, f"{seam.use}: {seam.reason}", seams.mismatch(seam))


def _modules() -> Iterator[Finding]:
    """Importing the engine shows that the public names which it uses are still there."""
    errors: dict[str, str] = {}
    modules = pkgutil.walk_packages(engine.__path__, f"{engine.__name__}.")
    for module in modules:
        try:
            importlib.import_module(module.name)
        except Exception as error:
            errors.setdefault(repr(error), module.name)
    for text, name in errors.items():
        yield _finding("import", name, "", text)
    if not errors:
        yield _finding("import", engine.__name__, "every module imports")


def _plugin() -> Iterator[Finding]:
    from sglang.srt.mem_cache.registry import registered_radix_cache_backends
    from sglang.srt.plugins import (
        GENERAL_PLUGINS_GROUP,
        PLATFORM_PLUGINS_GROUP,
        load_plugins,
        load_plugins_by_group,
    )

    from sglang_gdn_cache.engine import seams

    if not metadata.entry_points(group=GENERAL_PLUGINS_GROUP, value=_PLUGIN):
        yield _finding("entry point", _PLUGIN, "", f"It is not registered. Reinstall {_PACKAGE}.")
        return
    for point in metadata.distribution(_PACKAGE).entry_points:
        yield _finding("entry point", point.name, f"{point.group}: {point.value}")
    # As in a scheduler, where other plugins' hooks are applied after ours.
    settings.set_enabled(True)
    load_plugins()
    if settings.BACKEND not in registered_radix_cache_backends():
        problem = (
            "SGLang did not load it. If SGLANG_PLUGINS is set, it must list gdn_cache; if "
            "SGLANG_PLATFORM names another package's platform, unset it."
        )
        yield _finding("plugin", "gdn_cache", "", problem)
        return
    seams.install()
    lost = seams.not_in_force()
    for seam in lost:
        yield _finding("plugin", seam.target, "", "Another plugin replaces our wrapper.")
    if not lost:
        yield _finding("plugin", "gdn_cache", "loads, and every wrapper takes hold")
    if _PLATFORM not in load_plugins_by_group(PLATFORM_PLUGINS_GROUP):
        detail = "launch_server(ServerArgs(...)) needs it, on a GPU too. List it in SGLANG_PLUGINS."
        yield Finding(Status.WARNING, "plugin", _PLATFORM, detail)


def _variables() -> Iterator[Finding]:
    readers: dict[str, Callable[[str], object]] = {
        settings.variable_of(option.name): functools.partial(settings.parse, option.name)
        for option in fields(settings.Settings)
    }
    if budget.VARIABLE in os.environ and _is_on_our_cpu_platform():
        readers[budget.VARIABLE] = lambda _: budget.configured_mb()
    for name, text in sorted(os.environ.items()):
        if name in readers:
            try:
                yield _finding("variable", name, str(readers[name](text)))
            except ValueError as error:
                yield _finding("variable", name, "", str(error))
        elif name.startswith("SGLANG_GDN_CACHE_") and name != settings.ENABLED_VARIABLE:
            yield Finding(Status.WARNING, "variable", name, "No option has this name.")


def _is_on_our_cpu_platform() -> bool:
    from sglang.srt.platforms import current_platform

    return type(current_platform).__module__.startswith(cpu.__name__)


def _chat_template(name: str | None) -> None:
    """The HTTP process loads it, long after the flags were accepted."""
    from sglang.srt.parser.conversation import chat_template_exists

    if name and not chat_template_exists(name) and not os.path.isfile(name):
        raise ValueError(f"--chat-template {name} is neither a file nor a built-in template.")


def _modes(launch: Sequence[str]) -> Iterator[Finding]:
    from sglang.srt.server_args import prepare_server_args

    from sglang_gdn_cache.engine.launch.modes import Support, in_use

    complaints = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaints):
            server_args = prepare_server_args([*launch, settings.ENABLE_FLAG])
        server_args.resolve_once()
        server_args.check_server_args()
        _chat_template(server_args.chat_template)
    except SystemExit:
        complaint = complaints.getvalue().partition(": error: ")[2].strip()
        yield _finding("launch", "flags", "", complaint or "They start no server.")
    # SGLang refuses a launch with assertions and file errors, as well as with ValueError.
    except Exception as error:
        yield _finding("launch", "flags", "", str(error) or repr(error))
    else:
        for mode in in_use(server_args):
            status = Status.OK if mode.support is Support.RUN else Status.WARNING
            detail = f"{mode.support.capitalize()}. {mode.note}".strip()
            yield Finding(status, "mode", mode.name, detail)
        yield from _prefill(server_args)
        yield _finding("launch", "flags", "supported")


def _prefill(server_args: Arguments) -> Iterator[Finding]:
    from sglang.srt.arg_groups.overrides import model_config_of

    from sglang_gdn_cache.engine.launch import prefill

    if not settings.only_decodes(server_args.disaggregation_mode):
        model = model_config_of(server_args)
        status = Status.WARNING if prefill.cuts(model) else Status.OK
        yield Finding(status, "launch", "prefill", prefill.describe(model))


def _as_text(findings: list[Finding], problems: list[Finding]) -> str:
    """The versions, for a bug report, and then only what is not in order."""
    versions = [f for f in findings if f.topic in ("version", "route") and f not in problems]
    warnings = [f for f in findings if f.status is Status.WARNING]
    lines = [", ".join(f"{f.subject} {f.detail}" for f in versions)]
    lines += [f"{f.status.upper()}, {f.topic} {f.subject}: {f.detail}" for f in warnings + problems]
    if problems:
        return "\n".join([*lines, f"{len(problems)} of {len(findings)} checks found a problem."])
    return "\n".join([*lines, "No problem found."])
