"""Our flags, through SGLang's own parser and resolution."""

import argparse
import json
import os
import pickle
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import sglang
from sglang.srt import mem_cache
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.launch.settings import Settings

ROOT = Path(__file__).parents[3]

_WITHOUT_THE_FLAG = """
import contextlib, json, runpy, sys
from tests.engine.intrusions import intrusions

sys.argv = ["launch_server", "--help"]
with contextlib.suppress(SystemExit):
    runpy.run_module("sglang.launch_server", run_name="__main__")

from sglang.srt.server_args import prepare_server_args

prepare_server_args(["--model-path", "dummy"]).resolve_once()
print(json.dumps(intrusions()))
"""

# As `launch_server(ServerArgs(...))` begins, on a host where our platform declines.
_RESOLVED_BEFORE_PLUGINS = """
from sglang_gdn_cache import cpu

cpu._another_activates = lambda: True

from sglang.srt import plugins
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.server_args import ServerArgs

for backend in None, "gdn":
    args = ServerArgs(model_path="dummy", radix_cache_backend=backend)
    args.resolve_once()
    print(plugins._plugins_loaded, resolving_view(args).disable_mamba_decode_tracking)
"""


@pytest.fixture(autouse=True)
def environment():
    """Options travel in environment variables, which must not reach later tests' servers."""
    with mock.patch.dict(os.environ):
        settings.set_enabled(False)
        load_plugins()
        yield


@pytest.fixture(scope="module")
def fresh_launcher():
    """The help that a new process prints, and what it has wrapped after resolving a launch."""
    command = [sys.executable, "-c", _WITHOUT_THE_FLAG]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    text, _, wrapped = done.stdout.strip().rpartition("\n")
    return text, json.loads(wrapped)


def parse(flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return ServerArgs.from_cli_args(parser.parse_args(["--model-path", "dummy", *flags.split()]))


def resolve(server_args):
    server_args.resolve_once()
    return resolving_view(server_args)


@pytest.mark.heavy
def test_the_launchers_help_lists_our_flags(fresh_launcher):
    text, _ = fresh_launcher
    for flag in ["--enable-gdn-cache", *(settings.flag_of(f.name) for f in fields(Settings))]:
        assert f"\n  {flag}" in text


@pytest.mark.heavy
def test_without_the_flag_only_the_launchers_functions_are_wrapped(fresh_launcher):
    _, wrapped = fresh_launcher
    names = [
        f"ServerArgs.{name}" for name in ("add_cli_args", "check_server_args", "from_cli_args")
    ]
    assert wrapped == [f"sglang.srt.server_args.{n}" for n in [*names, "translate_renamed_kwargs"]]


def test_each_argument_that_we_read_is_one_of_sglangs():
    args = ServerArgs(model_path="dummy")
    assert [name for name in Arguments.__annotations__ if not hasattr(args, name)] == []


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-gdn-cache",
        "--radix-cache-backend gdn",
        "--enable-gdn-cache --radix-cache-backend gdn",
    ],
)
def test_either_spelling_turns_the_cache_on(flags):
    assert resolve(parse(flags)).radix_cache_backend == "gdn"
    assert settings.enabled()


def test_a_launch_without_the_flag_keeps_stocks_settings_after_one_with_it():
    def changed(args):
        return args.radix_cache_backend, args.enable_cache_report, settings.enabled()

    assert changed(resolve(parse("--enable-gdn-cache"))) == ("gdn", True, True)
    assert changed(resolve(parse(""))) == (None, False, False)


@pytest.mark.heavy
def test_arguments_that_are_resolved_before_plugins_are_loaded_get_our_settings():
    command = [sys.executable, "-c", _RESOLVED_BEFORE_PLUGINS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["False False", "True True"], done.stderr


def test_a_launch_follows_its_own_record_wherever_and_whenever_that_was_resolved(model):
    def sent_by_a_trainer(backend):
        args = ServerArgs(model_path=str(model), device="cpu", radix_cache_backend=backend)
        args.resolve_once()
        return pickle.loads(pickle.dumps(args))

    ours, stock = sent_by_a_trainer("gdn"), sent_by_a_trainer(None)
    for args in ours, stock:
        args.check_server_args()
        assert settings.enabled() == (args is ours)


def test_a_record_that_was_resolved_without_us_is_refused_before_any_process_starts():
    args = ServerArgs(model_path="dummy", radix_cache_backend="gdn")
    with mock.patch.dict(resolution_hooks._HOOKS, clear=True):
        args.resolve_once()
    with pytest.raises(ValueError, match=r"list gdn_cpu .*load_plugins"):
        args.check_server_args()


class Launched(Exception):
    pass


def engine_backend(**keywords):
    with mock.patch.object(Engine, "_launch_subprocesses", side_effect=Launched) as launch:
        with mock.patch("atexit.register"), pytest.raises(Launched):
            Engine(model_path="dummy", **keywords)
        return resolve(launch.call_args.kwargs["server_args"]).radix_cache_backend


def test_the_engine_takes_the_flag_as_a_keyword():
    assert engine_backend(enable_gdn_cache=True) == "gdn"
    assert engine_backend(enable_gdn_cache=False) is None
    with pytest.raises(ValueError, match="conflicts with --radix-cache-backend flexkv"):
        engine_backend(enable_gdn_cache=True, radix_cache_backend="flexkv")


def test_options_reach_the_settings_that_a_scheduler_reads():
    parse("--enable-gdn-cache --gdn-cache-eviction lru --gdn-cache-max-waits 0")
    assert Settings.from_environment() == Settings(eviction="lru", max_waits=0)


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--gdn-cache-eviction", "fifo", "one of learned, greedy-dual, lru"),
        ("--gdn-cache-split-tokens", "0", "a whole number, at least 1"),
        ("--gdn-cache-tail-tokens", "1.5", "a whole number, at least 1"),
        ("--gdn-cache-max-waits", "-1", "a whole number, at least 0"),
    ],
)
def test_a_bad_value_is_a_usage_error_that_says_what_is_expected(capsys, flag, value, expected):
    with pytest.raises(SystemExit):
        parse(f"--enable-gdn-cache {flag} {value}")
    complaint = capsys.readouterr().err.splitlines()[-1]
    assert flag in complaint
    assert f"must be {expected}; got '{value}'" in complaint


def test_a_bad_variable_stops_an_engine_before_any_process_starts():
    os.environ["SGLANG_GDN_CACHE_MAX_WAITS"] = "many"
    with pytest.raises(ValueError, match=r"SGLANG_GDN_CACHE_MAX_WAITS\) must be a whole number"):
        resolve(ServerArgs(model_path="dummy", radix_cache_backend="gdn"))


def test_another_back_end_conflicts_with_the_flag():
    with pytest.raises(ValueError, match="conflicts with --radix-cache-backend flexkv"):
        parse("--enable-gdn-cache --radix-cache-backend flexkv")


def test_an_option_without_the_flag_is_refused():
    with pytest.raises(ValueError, match="--gdn-cache-eviction needs --enable-gdn-cache"):
        parse("--gdn-cache-eviction lru")


@pytest.mark.parametrize(
    "version",
    [
        "1.0.0",
        "1.0.2",
        "1.0.1.1",
        "1.0.1rc1",
        "1.0.0.post1",
        "1.0.1.post1.dev3",
        "1.0.2.dev7+g1234567",
    ],
)
def test_another_sglang_is_refused_with_the_flag_and_left_alone_without(monkeypatch, version):
    monkeypatch.setattr(sglang, "__version__", version)
    complaint = (
        "works with SGLang 1.0.1 and its post-releases, but .* is installed. Install sglang==1.0.1"
    )
    with pytest.raises(ValueError, match=complaint):
        parse("--enable-gdn-cache")
    with pytest.raises(ValueError, match=complaint):
        resolve(ServerArgs(model_path="dummy", radix_cache_backend="gdn"))
    assert resolve(parse("")).radix_cache_backend is None


@pytest.mark.parametrize("version", ["1.0.1+gdn", "1.0.1.post1", "1.0.1.post2+gdn"])
def test_a_fork_or_a_post_release_is_accepted(monkeypatch, version):
    monkeypatch.setattr(sglang, "__version__", version)
    assert resolve(parse("--enable-gdn-cache")).radix_cache_backend == "gdn"


@pytest.mark.parametrize("version", ["1.0.1", "1.0.1.post1"])
def test_a_missing_seam_stops_the_launcher_before_any_process_starts(monkeypatch, version):
    monkeypatch.setattr(sglang, "__version__", version)
    monkeypatch.delattr(PrefillAdder, "_mamba_branch_cut")
    with pytest.raises(ValueError, match=r"(?s)_mamba_branch_cut is missing.*doctor"):
        resolve(parse("--enable-gdn-cache"))


def test_a_fork_with_the_earlier_patch_series_is_refused_until_that_is_reverted(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(mem_cache, "__path__", [*mem_cache.__path__, str(tmp_path)])
    (tmp_path / "extension" / "__pycache__").mkdir(parents=True)
    (added := tmp_path / "extension" / "__init__.py").touch()
    with pytest.raises(ValueError, match=r"Revert that series and apply the one .* in patches/"):
        parse("--enable-gdn-cache")
    added.unlink()
    assert resolve(parse("--enable-gdn-cache")).radix_cache_backend == "gdn"
