import pytest
import torch
from sglang.srt import platforms
from sglang.srt.platforms.interface import SRTPlatform

from sglang_gdn_cache import cpu
from testbed.probes import plugin_env


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
def test_sglang_picks_the_platform_on_a_host_without_a_device():
    assert type(platforms.current_platform).__name__ == "TorchCpuPlatform"


def test_the_platform_declines_on_a_gpu_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert cpu.activate() is None


def test_the_platform_declines_where_sglang_has_its_own_cpu_engine(monkeypatch):
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert cpu.activate() is None


def test_every_device_that_sglang_looks_for_is_asked_about():
    probes = {name for name in vars(platforms) if name.endswith("_available")}
    assert probes == set(cpu._DEVICE_PROBES)


class OtherPlatform(SRTPlatform):
    pass


def with_its_device():
    return f"{__name__}:OtherPlatform"


def without_its_device():
    return None


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
@pytest.mark.parametrize(
    ("other", "variables", "chosen"),
    [
        (with_its_device, {}, "OtherPlatform"),
        (with_its_device, {"SGLANG_PLATFORM": "gdn_cpu"}, "TorchCpuPlatform"),
        (with_its_device, {"SGLANG_PLUGINS": "gdn_cpu"}, "TorchCpuPlatform"),
        (without_its_device, {}, "TorchCpuPlatform"),
    ],
)
def test_it_gives_way_to_another_packages_platform(other, variables, chosen, tmp_path, monkeypatch):
    plugin_env(tmp_path, f"{__name__}:{other.__name__}", group="sglang.srt.platforms")
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert type(platforms._resolve_platform()).__name__ == chosen
