"""Two pipeline stages, and ranks that were not started alike."""

import os
from pathlib import Path

import pytest

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.reference import Reference
from sglang_gdn_cache.harness.server import Server, ServerError
from testbed import metrics
from testbed.probes import plugin_env
from testbed.soak import Config, soak

pytestmark = [pytest.mark.live, pytest.mark.slow]

DECISIONS = ("saves_total", "restores_total", "evictions_total", "held_back_seconds_total")


@pytest.mark.parametrize(
    ("page", "flags"),
    [(1, ()), (64, ("--enable-unified-memory", "--pp-async-batch-depth", 1))],
    ids=["separate", "unified"],
)
def test_stages_decide_alike_under_the_soak(tmp_path, page, flags):
    model = build_model(tmp_path / "model", "qwen3_5_deep")
    config = Config(page, mixed=False, overlap=False, flags=flags)
    # Five linear layers and one, so that a slot weighs more on one stage than on the other.
    env = {"SGLANG_PP_LAYER_PARTITION": "6,2"}
    stages = ("--pp-size", 2, "--enable-metrics-for-all-schedulers")
    with config.server(model, tmp_path, *stages, env=env) as server:
        report = soak(server, config, Reference(model), replies=100)
        print(report)
        assert not report.failures
        for name in DECISIONS:
            counts = {"0": {}, "1": {}}
            for sample in metrics.samples(server, f"sglang:gdn_cache_{name}"):
                stage = counts[sample.labels.pop("pp_rank")]
                stage[str(sample.labels)] = sample.value
            assert counts["0"] == counts["1"] != {}, name


def lose_the_template_on_the_second_rank():
    """A plugin."""
    from sglang.srt.runtime_context import get_parallel

    from sglang_gdn_cache.engine.frontend.markers import Markers

    def learn(tokenizer, override):
        second = get_parallel().tp_rank or get_parallel().pp_rank
        return sound(tokenizer, "missing.jinja" if second else override)

    sound, Markers.learn = Markers.learn, learn


def test_a_template_that_one_rank_lacks_stops_the_server(model, tmp_path):
    env = plugin_env(tmp_path, f"{__name__}:{lose_the_template_on_the_second_rank.__name__}")
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    server = Server(model, "--enable-gdn-cache", "--tp-size", 2, env=env)
    with pytest.raises(ServerError), server:
        pass
    log = server.log.read_text()
    assert "The chat template's user marker is (" in log
    assert "on rank 0 and () on rank 1." in log
    assert "missing.jinja" in log
