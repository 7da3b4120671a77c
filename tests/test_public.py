"""What docs/options.md made public in the first release. Add to these lists; never take away."""

import argparse
import inspect
import json
import logging
import os
import re
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch
from prometheus_client import CollectorRegistry
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from sglang_gdn_cache import kernels
from sglang_gdn_cache.cli import demo, main, replay
from sglang_gdn_cache.cpu import model as models
from sglang_gdn_cache.cpu.install import limit_pools
from sglang_gdn_cache.engine.launch.settings import Settings
from sglang_gdn_cache.engine.scheduler.metrics import Metrics
from sglang_gdn_cache.replay.geometry import load_model
from tests.engine.test_metrics import Pools
from tests.races.rig import open_rig, text

OPTIONS = {
    "eviction": ("learned", ["greedy-dual", "lru"]),
    "tail_tokens": (16, [1]),
    "split_tokens": (128, [1]),
    "chunk_tokens": (512, [1]),
    "max_waits": (3, [0]),
    "billing_header": ("drop", ["keep"]),
    "keys": ("shared", ["separate"]),
    "max_hold_seconds": (300, [0]),
    "host_kv_ratio": (11, [1]),
    "block_events": ("all", ["restorable"]),
    "prefill_ahead": (False, [True]),
    "adopt_store": (False, [True]),
}
"""Each option's default, and other values that it takes."""
PUBLISHER = "--kv-events-config", '{"publisher": "zmq"}'
_REASONS = "reason", "hit new_prompt not_checkpointed save_skipped evicted other_key"
METRICS = {
    "slots": ("role", "free live reserved checkpoint"),
    "requests_total": _REASONS,
    "tokens_lost_total": _REASONS,
    "saves_total": ("place", "hint branch prompt system message chunk reply"),
    "skips_total": ("cause", "exists duplicate cancelled unpromotable no_slot not_worth_it"),
    "tokens_restored_total": None,
    "restores_total": None,
    "evictions_total": None,
    "held_back_tokens_total": None,
    "longest_hold_seconds": None,
}
CONTESTANTS = "gdn stock stock_tuned gdn_greedy_dual gdn_lru gdn_split"
PRESETS = (
    "qwen3-next-80b qwen3.5-0.8b qwen3.5-27b qwen3.5-35b-a3b qwen3.5-397b-a17b kimi-linear "
    "nemotron-3-nano"
)
KINDS = "qwen3_5 qwen3_5_mtp qwen3_5_moe qwen3_5_vl qwen3_5_moe_vl qwen3_next"


@pytest.fixture(autouse=True)
def as_a_process_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        load_plugins()
        yield


def launch(*flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return ServerArgs.from_cli_args(parser.parse_args(["--model-path", "dummy", *flags]))


@pytest.mark.parametrize("flags", ["--enable-gdn-cache", "--radix-cache-backend gdn"])
def test_the_flags_that_turn_the_cache_on(flags):
    args = launch(*flags.split())
    args.resolve_once()
    assert resolving_view(args).radix_cache_backend == "gdn"


def test_the_option_for_block_events_needs_a_publisher():
    flags = "--enable-gdn-cache", "--gdn-cache-block-events", "restorable"
    launch(*flags, *PUBLISHER)
    with pytest.raises(ValueError, match="restorable needs --kv-events-config"):
        launch(*flags)


def flag_of(name):
    return f"--gdn-cache-{name.replace('_', '-')}"


def test_every_option_of_the_settings_is_listed_here():
    assert {option.name for option in fields(Settings)} == OPTIONS.keys()


def test_the_manual_has_the_options_that_are_listed_here_and_their_defaults():
    page = (Path(__file__).parents[1] / "docs" / "options.md").read_text()
    assert set(re.findall(r"--gdn-cache-[\w-]+", page)) == set(map(flag_of, OPTIONS))
    rows = re.findall(r"^\| `(--gdn-cache-[\w-]+)` \| `?(\w+)`? \|", page, re.MULTILINE)
    assert dict(rows) == {
        flag_of(name): "off" if default is False else str(default)
        for name, (default, _) in OPTIONS.items()
    }


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_as_a_default_a_flag_and_a_variable(name):
    default, others = OPTIONS[name]
    assert getattr(Settings.from_environment(), name) == default
    for value in others:
        argument = [] if value is True else [str(value)]
        launch("--enable-gdn-cache", *PUBLISHER, flag_of(name), *argument)
        assert getattr(Settings.from_environment(), name) == value
        os.environ[f"SGLANG_GDN_CACHE_{name.upper()}"] = str(default)
        assert getattr(Settings.from_environment(), name) == default


def test_a_requests_hints_and_a_replys_report():
    prompt = text(400)
    with open_rig() as rig:
        rig.ask(prompt, hints=[137, -100])
        for depth in 137, 300:
            req = rig.ask(prompt[:depth] + text(30, seed=depth))
            report = req.gdn.report_json()
            released = {"kv_matched": depth, "restored": depth, "reason": "hit"}
            assert report.items() >= released.items()


def test_the_metrics_and_their_labels():
    registry, common = CollectorRegistry(), {"model_name": "m", "tp_rank": "0", "pp_rank": "0"}
    Metrics(common, Pools(), registry)
    for name, label in METRICS.items():
        for labels in [{label[0]: value} for value in label[1].split()] if label else [{}]:
            value = registry.get_sample_value(f"sglang:gdn_cache_{name}", common | labels)
            assert value == 0, (name, labels)


@pytest.fixture
def trace(tmp_path):
    line = {"input_length": 1000, "output_length": 3, "hash_ids": [1, 2, 3, 4]}
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(json.dumps(line | {"timestamp": t}) for t in (0, 60_000)))
    return str(path)


def test_replays_options_and_json(trace, capsys, tmp_path):
    options = "--model qwen3-next-80b --memory 8GB,9GiB --json --plot p.svg --block-size 256 "
    options += "--drop-replies --chunked-prefill-size 4096 --prefill-ms 50 --token-ms 5 --jobs 1 "
    assert main(["replay", trace, *options.split(), "--contestants", *CONTESTANTS.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["requests"], found["prompt_tokens"]) == (2, 2000)
    assert found["state_bytes"] > found["kv_bytes_per_token"] > 0
    assert [size["memory_bytes"] for size in found["sizes"]] == [8 * 10**9, 9 << 30]
    for size in found, *found["sizes"]:
        assert size["hit_rate"].keys() >= {*CONTESTANTS.split(), "ceiling"}
        assert size["hit_rate"]["gdn"] == 1 - size["prefilled_tokens"]["gdn"] / 2000 > 0.4
        assert size["uncached_per_request"]["gdn"].keys() >= {"median", "p90"}
        assert size["refused_requests"]["gdn"] == 0
        assert size["lost_tokens"]["gdn"]["first_seen"] == 1000 + 1  # A prompt's last token is run.
        assert size["recommended_flags"] in size["flags"].values()
    assert (tmp_path / "p.svg").exists()


def test_replays_replicas_and_their_routers(trace, capsys):
    options = "--model qwen3-next-80b --memory 8GB --replicas 2 --block-size 256 --json --jobs 1"
    assert main(["replay", trace, *options.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    shares = {"gdn/round_robin": 0.5, "gdn/kv": 1, "gdn/checkpoints": 1}
    assert (found["replicas"], found["busiest_replica_share"]) == (2, shares)


@pytest.mark.parametrize("preset", PRESETS.split())
def test_replays_presets_and_tune(preset, trace, monkeypatch):
    monkeypatch.setattr(replay, "run", lambda args: args.tune and load_model(args.model) and 7)
    assert main(["replay", trace, "--model", preset, "--memory", "80GB", "--tune"]) == 7


def test_doctors_options_and_json(capsys):
    assert main(["doctor", "--json", "--", "--no-such-flag"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] is False
    assert all(f.keys() >= {"status", "topic", "subject", "detail"} for f in report["findings"])
    found = {(finding["topic"], finding["status"]) for finding in report["findings"]}
    topics = "version", "route", "seam", "import", "entry point", "plugin"
    assert found >= {("launch", "problem"), *((topic, "ok") for topic in topics)}


def test_the_demo_needs_no_argument(monkeypatch):
    """tests/cli/test_demo.py runs it."""
    monkeypatch.setattr(demo, "run", lambda args: 7)
    assert main(["demo"]) == 7


def test_the_restorer():
    pool = torch.arange(4.0).reshape(1, 4, 1).repeat(2, 1, 8)
    restore = kernels.Restorer(tensors=[pool])
    restore(sources=torch.tensor([1, kernels.CLEAR]), destinations=torch.tensor([2, 3]))
    assert (pool[1, :, 0].tolist(), kernels.CLEAR) == ([0, 1, 1, 0], -1)


def test_the_model_builders(tmp_path):
    """tests/cpu/test_model.py builds each kind."""
    call = inspect.signature(models.build_model).bind(path="folder")
    call.apply_defaults()
    assert call.args[:2] == ("folder", call.arguments["kind"]) == ("folder", "qwen3_5")
    assert models.KINDS.keys() >= set(KINDS.split())
    assert (models.build_adapter(path=str(tmp_path), seed=1) / "adapter_config.json").exists()


def test_the_cpu_platforms_pool_size():
    os.environ["SGLANG_GDN_CPU_POOL_MB"] = "512"
    sizer = kv_cache_configurator.KVCacheConfigurator
    with (
        mock.patch.dict(vars(kv_cache_configurator)),
        mock.patch.object(sizer, "_profile_available_bytes", lambda *_: 0),
    ):
        limit_pools(torch.nn.Module())
        assert kv_cache_configurator.get_available_gpu_memory() == 0.5
