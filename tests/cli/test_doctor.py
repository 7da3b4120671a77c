import os
import subprocess
import sys
from dataclasses import fields
from importlib import metadata

import pytest
import sglang
from sglang.srt import plugins
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache import registry

from sglang_gdn_cache.cli import main
from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.version import is_patched

pytestmark = pytest.mark.usefixtures("as_a_process_of_its_own")


@pytest.fixture
def launch(model):
    return "--model-path", model, "--device", "cpu"


def test_a_sound_installation_passes_with_every_seam_listed(doctor):
    found = doctor()
    assert found["problem"] == found["warning"] == {}
    assert found["ok"].keys() >= {seam.target for seam in seams.table()}
    assert found["ok"]["sglang"] == sglang.__version__
    assert found["ok"]["patches/"] == ("applied" if is_patched() else "not applied")
    assert found["ok"]["gdn_cache"].startswith("loads")


def test_the_text_is_the_versions_what_is_amiss_and_the_verdict(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    versions, verdict = capsys.readouterr().out.splitlines()
    assert f"sglang {sglang.__version__}" in versions
    assert verdict == "No problem found."
    monkeypatch.delattr(PrefillAdder, "_mamba_branch_cut")
    os.environ["SGLANG_GDN_CACHE_EVICT"] = "lru"
    assert main(["doctor"]) == 1
    _, warning, problem, verdict = capsys.readouterr().out.splitlines()
    assert warning.startswith("WARNING, variable SGLANG_GDN_CACHE_EVICT")
    assert problem.endswith("PrefillAdder._mamba_branch_cut: is missing")
    assert verdict.startswith("1 of ")


def test_a_post_release_passes_unless_a_seam_has_moved(doctor, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.0.1.post1")
    assert doctor()["problem"] == {}
    monkeypatch.delattr(PrefillAdder, "_mamba_branch_cut")
    assert list(doctor()["problem"].values()) == ["is missing"]


def test_a_list_of_plugins_without_the_platform_is_a_warning(doctor):
    os.environ["SGLANG_PLUGINS"] = "gdn_cache"
    assert "launch_server" in doctor()["warning"]["gdn_cpu"]


def test_on_another_release_it_lists_the_seams_that_moved(doctor, monkeypatch, launch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    monkeypatch.setattr(PrefillAdder, "add_one_req", lambda self, req: None)
    found = doctor(*launch)
    version, seam = found["problem"].values()
    assert "works with SGLang 1.0.1 and its post-releases, but 1.1.0 is installed" in version
    assert seam.startswith("takes (req), not (req, has_chunked_req")
    assert found["warning"]["flags"].startswith("Not checked")


def test_a_public_name_that_moved_is_a_problem(doctor, monkeypatch):
    monkeypatch.delitem(sys.modules, "sglang_gdn_cache.engine.scheduler.startup", raising=False)
    monkeypatch.delattr(registry, "create_unified_radix_cache")
    (problem,) = doctor()["problem"].values()
    assert "cannot import name 'create_unified_radix_cache'" in problem


def test_without_sglang_it_says_how_to_install_it():
    script = "import sys; sys.modules['sglang'] = None; from sglang_gdn_cache.cli import main; "
    script += "sys.exit(main(['doctor']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "SGLang is not installed. Run `pip install sglang==1.0.1`" in done.stdout


def test_a_missing_entry_point_is_a_problem(doctor, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda **_: ())
    assert "Reinstall" in doctor()["problem"]["sglang_gdn_cache.plugin:register"]


def test_a_plugin_that_sglang_is_told_to_skip_is_a_problem(doctor, monkeypatch):
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(registry, "_RADIX_CACHE_REGISTRY", {})
    os.environ["SGLANG_PLUGINS"] = "other"
    assert "SGLANG_PLUGINS" in doctor()["problem"]["gdn_cache"]


def test_a_wrapper_that_something_replaced_is_a_problem(doctor, monkeypatch):
    seams.install()
    monkeypatch.setattr(Scheduler, "run_batch", Scheduler.run_batch.__wrapped__)
    assert list(doctor()["problem"]) == ["sglang.srt.managers.scheduler.Scheduler.run_batch"]


def test_a_supported_launch_lists_its_modes(doctor, launch):
    found = doctor(*launch, "--page-size", 64)
    assert found["problem"] == {}
    assert found["ok"].keys() >= {"Qwen3_5ForCausalLM", "--page-size", "flags"}


def test_a_launch_whose_prefills_would_be_cut_is_a_warning(doctor, launch, tmp_path):
    assert "exact depths" in doctor(*launch)["ok"]["prefill"]
    found = doctor("--model-path", build_model(tmp_path, "nemotron_h"), "--device", "cpu")
    assert found["problem"] == {}
    assert "is cut to save more" in found["warning"]["prefill"]


def test_a_mode_that_has_not_run_is_a_warning(doctor, launch):
    found = doctor(*launch, "--linear-attn-backend", "flashinfer")
    assert found["problem"] == {}
    assert "source only" in found["warning"]["--linear-attn-*-backend flashinfer"]


def test_a_flag_that_is_overridden_is_a_warning(doctor, launch):
    found = doctor(*launch, "--radix-eviction-policy", "lfu")
    assert found["problem"] == {}
    assert found["warning"]["--radix-eviction-policy"].startswith("Overridden. ")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--disable-radix-cache", "does not work with --disable-radix-cache"),
        ("--radix-cache-backend flexkv", "conflicts with"),
        ("--gdn-cache-eviction fifo", "must be one of"),
        ("--max-mamba-cache-size 1", "Raise --max-mamba-cache-size from 1 to 2"),
        ("--mamba-full-memory-ratio 0", "--mamba-full-memory-ratio"),
        ("--max-running-requests 0", "--max-running-requests"),
        ("--max-total-tokens 32 --page-size 64", "--max-total-tokens"),
        ("--chat-template missing.jinja", "missing.jinja is neither a file"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_launch_that_would_fail_is_a_problem(doctor, launch, flags, complaint):
    assert complaint in doctor(*launch, *flags.split())["problem"]["flags"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((settings.variable_of(option.name), "bogus") for option in fields(settings.Settings)),
        ("SGLANG_GDN_CPU_POOL_MB", "1GB"),
        ("SGLANG_GDN_CPU_POOL_MB", "0"),
    ],
)
def test_a_variable_that_would_stop_the_server_is_a_problem(doctor, launch, name, value):
    os.environ[name] = value
    assert repr(value) in doctor()["problem"][name]
    # The launcher's own resolution refuses it too.
    assert name in doctor(*launch)["problem"]["flags"]


def test_a_flag_overrides_a_bad_variable_and_an_unknown_one_is_a_warning(doctor, launch):
    os.environ |= {"SGLANG_GDN_CACHE_EVICTION": "bogus", "SGLANG_GDN_CACHE_EVICT": "lru"}
    found = doctor(*launch, "--gdn-cache-eviction", "lru")
    assert found["problem"] == {}
    assert list(found["warning"]) == ["SGLANG_GDN_CACHE_EVICT"]
