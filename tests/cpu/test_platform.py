import pytest
import torch
from sglang.srt import platforms

from sglang_gdn_cache import cpu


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
