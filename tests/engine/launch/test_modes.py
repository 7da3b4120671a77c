"""Refusals and warnings, through SGLang's own parsing and resolution of a launch."""

import json
import logging
import os
import re
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.arg_groups.model_overrides import qwen3_5
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.engine.launch import modes, resolution, settings
from sglang_gdn_cache.engine.launch.modes import MODES, Support

DOCS = Path(__file__).parents[3] / "docs" / "modes.md"
REFUSED = {mode.name: mode for mode in MODES if mode.support is Support.REFUSED}

STORAGE = "--enable-hierarchical-cache --hicache-storage-backend"
# What sets each mode off, where that is not simply its name as a flag.
FLAGS = {
    "--linear-attn-*-backend other than triton or flashinfer": "--linear-attn-backend cutedsl",
    "--pp-size with speculation": "--pp-size 2 --speculative-algorithm NGRAM",
    "--pp-size with --enable-hierarchical-cache": "--pp-size 2 --enable-hierarchical-cache",
    "--optimistic-prefill-attempts with a write-through host tier": "--disaggregation-mode prefill "
    "--optimistic-prefill-attempts 1 --enable-hierarchical-cache",
    "any other --speculative-algorithm": "--speculative-algorithm STANDALONE",
    "--dcp-size or --attn-cp-size": "--dcp-size 2",
    "--dllm-algorithm": "--dllm-algorithm LowConfidence",
    "--enable-deterministic-inference with states of 16 bits": (
        "--enable-deterministic-inference --mamba-ssm-dtype bfloat16"
    ),
    "--enable-deterministic-inference with --hicache-storage-backend": (
        f"--enable-deterministic-inference {STORAGE} file"
    ),
    "--hicache-storage-backend aibrix, eic, simm, tensorcast or shm": f"{STORAGE} shm",
    "any other --hicache-storage-backend": f"{STORAGE} nixl",
    "--hicache-storage-backend with --kt-weight-path, --enable-paged-experts, "
    "--enable-hi-engram or --offload-group-size": f"{STORAGE} file --offload-group-size 2",
    "--gdn-cache-prefill-ahead with --disaggregation-mode": (
        "--gdn-cache-prefill-ahead --disaggregation-mode decode"
    ),
    "--gdn-cache-adopt-store without --hicache-storage-backend": "--gdn-cache-adopt-store",
    "--gdn-cache-adopt-store with --hicache-storage-backend mooncake": (
        f"--gdn-cache-adopt-store {STORAGE} mooncake"
    ),
}
SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 64}
CONFIGS = {
    "a model with no linear-attention layers": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
    },
    "a model whose kernels take no snapshots": {
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "num_key_value_heads": 4,
        "layer_types": ["conv", "conv", "conv", "full_attention"],
    },
}


@pytest.fixture
def resolve(model, monkeypatch):
    load_plugins()
    was_enabled = settings.enabled()

    def run(*flags, path=model, ours=True):
        launch = [
            "--model-path",
            str(path),
            "--device",
            "cpu",
            *["--enable-gdn-cache"] * ours,
            *flags,
        ]
        with monkeypatch.context() as patch:
            patch.setattr(logging, "basicConfig", lambda **_: None)
            server_args = prepare_server_args(launch)
        server_args.resolve_once()
        return server_args

    with mock.patch.dict(os.environ):
        yield run
    settings.set_enabled(was_enabled)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_mode_stops_the_launch_with_its_cause_and_remedy(
    name, resolve, model, monkeypatch, tmp_path
):
    flags, path = [], model
    if name in CONFIGS:
        (tmp_path / "config.json").write_text(json.dumps(SMALL | CONFIGS[name]))
        path = tmp_path
    elif name == "--enable-mixed-chunk with sparse attention (QSA)":
        flags, path = ["--enable-mixed-chunk"], build_model(tmp_path, "qwen4_exp")
    elif name == "a model with sliding-window layers":
        monkeypatch.setattr(modes.Launch, "has_windows", True)
    elif name.startswith("SGLANG_"):
        monkeypatch.setenv(name, "1")
    else:
        flags = FLAGS.get(name, name).split()
    with pytest.raises(ValueError) as refusal:
        resolve(*flags, path=path)
    assert f"--enable-gdn-cache does not work with {name}. {REFUSED[name].note}" in str(
        refusal.value
    )
    assert re.search(r"\b(Drop|drop|Use|Choose|Unset)\b", REFUSED[name].note)


def test_a_decode_server_is_resolved_as_without_the_flag(resolve):
    flags = ("--disaggregation-mode", "decode")
    ours, stock = (resolving_view(resolve(*flags, ours=ours)) for ours in (True, False))
    for name in resolution.REQUIRED.keys() - {"enable_cache_report"}:
        assert getattr(ours, name) == getattr(stock, name), name


def test_a_plain_launch_has_no_warning(resolve, caplog):
    found = modes.in_use(resolve("--dtype", "float32"))
    assert [mode.name for mode in found] == ["Qwen3_5ForCausalLM"]
    assert "GDN cache" not in caplog.text


def test_a_mode_checked_only_against_the_source_warns(resolve, caplog):
    resolve("--linear-attn-backend", "flashinfer")
    assert "checked against the source only: --linear-attn-*-backend" in caplog.text


@pytest.mark.parametrize("name", ["aibrix", "eic", "simm", "tensorcast"])
def test_a_back_end_that_cannot_hold_a_state_is_refused(name, resolve):
    with pytest.raises(ValueError, match="cannot hold a recurrent state"):
        resolve(*STORAGE.split(), name)


@pytest.mark.parametrize(
    "flags",
    [
        "--mamba-radix-cache-strategy no_buffer",
        "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule",
        "--mamba-radix-cache-strategy no_buffer --page-size 64",
        "--mamba-radix-cache-strategy extra_buffer_lazy",
        "--mamba-max-states-per-path 1",
        "--radix-eviction-policy lfu",
        '--radix-eviction-policy slru --radix-eviction-policy-config {"protected_threshold":4}',
    ],
)
def test_a_flag_that_tunes_what_we_replace_is_overridden_with_one_line(flags, resolve, caplog):
    flag, _, *rest = flags.split()
    found = resolving_view(resolve(*flags.split()))
    assert caplog.text.count(f"GDN cache, overridden: {flag}.") == 1
    plain = resolving_view(resolve(*(rest if "config" not in flags else ())))
    for name in (
        *("mamba_radix_cache_strategy", "mamba_max_states_per_path", "radix_eviction_policy"),
        *("radix_eviction_policy_config", "disable_overlap_schedule", "page_size"),
    ):
        assert getattr(found, name) == getattr(plain, name), name


def test_deterministic_inference_is_refused_if_the_window_rounds_or_rl_implies_it(
    resolve, monkeypatch
):
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "bfloat16")
    resolve("--enable-deterministic-inference", "--dtype", "bfloat16")
    for flags in (
        "--enable-deterministic-inference --dtype float16",
        "--rl-on-policy-target fsdp --mamba-ssm-dtype bfloat16",
    ):
        with pytest.raises(ValueError, match="states of 16 bits"):
            resolve(*flags.split())


def test_flashinfer_is_named_phase_by_phase_so_that_snapshots_stay_on(resolve):
    found = resolving_view(resolve("--linear-attn-backend", "flashinfer"))
    assert found.linear_attn_prefill_backend == found.linear_attn_decode_backend == "flashinfer"
    assert found.mamba_radix_cache_strategy == "extra_buffer"


class NoAttention:
    attention_backend = None

    def __init__(self, view):
        self._view = view

    def __getattr__(self, name):
        return getattr(self._view, name)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--disable-overlap-schedule",
        "--linear-attn-backend flashinfer",
        "--disable-overlap-schedule --mamba-radix-cache-strategy no_buffer",
    ],
)
def test_on_sm_100_the_flag_changes_neither_attention_nor_pages(
    flags, resolve, monkeypatch, tmp_path
):
    monkeypatch.setattr(qwen3_5, "get_platform", lambda: SimpleNamespace(is_sm100=True))
    monkeypatch.setattr(qwen3_5, "get_default_attn_backend", lambda *_, **__: "trtllm_mha")
    # On a CPU, attention kernels are chosen before the model's defaults are asked.
    monkeypatch.setattr(qwen3_5, "resolving_view", lambda args: NoAttention(resolving_view(args)))
    path = build_model(tmp_path, "qwen3_next")

    def chosen(*more, ours):
        found = resolving_view(resolve(*flags.split(), *more, path=path, ours=ours))
        return found.attention_backend, found.page_size

    assert chosen(ours=True) == chosen(ours=False) == ("triton", 1)
    if not flags:
        # What forcing the strategy from the start would choose, and a CPU then refuses.
        with pytest.raises(ValueError, match="TRTLLM MHA"):
            chosen("--mamba-radix-cache-strategy", "extra_buffer", ours=False)
        with pytest.raises(ValueError, match="TRTLLM MHA"):
            chosen("--mamba-radix-cache-strategy", "extra_buffer_lazy", ours=True)


def markdown(support):
    """The names of the modes at one level of support, as a list in docs/modes.md."""
    code = re.compile(r"--[\w*-]+\w|SGLANG_\w+|\w+For[A-Z]\w+")
    items = (code.sub(r"`\g<0>`", f"- {mode.name}") for mode in MODES if mode.support is support)
    return "\n".join(
        textwrap.fill(item, 100, subsequent_indent="  ", break_on_hyphens=False) for item in items
    )


@pytest.mark.parametrize("support", Support)
def test_the_docs_list_each_mode_under_its_level_of_support(support):
    section = DOCS.read_text().partition(f"## {support.capitalize()}\n")[2].partition("## ")[0]
    names = markdown(support)
    assert f"\n\n{names}\n\n" in section, f"docs/modes.md should list as {support}:\n{names}"
