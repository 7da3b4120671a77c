"""benchmarks/race.py: its loads, its baseline, and one whole run. No test judges a time."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import race
from testbed.race_loads import LOADS, Answer, play
from testbed.real_sizes import write_qwen3_5_4b


def prompts_of(load, seed=1):
    """Each prompt with its reply, in sorted order."""
    seen = []

    def ask(prompt, length):
        seen.append((prompt, reply := [7] * length))
        return reply, Answer(1, 2, len(prompt), 0)

    play(LOADS[load], ask, seed, shrink=100)
    return sorted(seen)


def test_a_seed_gives_every_server_the_same_prompts():
    assert prompts_of("append") == prompts_of("append") != prompts_of("append", seed=2)


@pytest.mark.parametrize(("load", "count"), [("append", 16 * 3), ("dropped", 0), ("never", 0)])
def test_only_a_chat_that_appends_repeats_a_prompt_and_its_reply(load, count):
    histories = [
        (prompt + reply, later) for (prompt, reply), (later, _) in pairwise(prompts_of(load))
    ]
    assert sum(later[: len(history)] == history for history, later in histories) == count


def test_stocks_best_is_chosen_for_each_measure():
    def rounds(first, seconds):
        return [{"mean_ttft_ms": first, "longest_ttft_ms": first, "seconds": seconds}]

    runs = {"stock": rounds(20, 4), "stock-dense": rounds(10, 8)}
    runs |= {"ours": rounds(7, 4), "ours-slow": rounds(7, 5), "ours-late": rounds(9, 2)}
    summary = race.summarise(runs, target=0.8)
    assert summary["ratios"]["ours-slow"]["mean_ttft_ms"].mean == pytest.approx(0.7)
    assert summary["ratios"]["ours-slow"]["seconds"].mean == pytest.approx(1.25)
    assert summary["met"] == {"ours": True, "ours-slow": False, "ours-late": False}


def test_the_model_for_a_gpu_has_3_6_billion_weights_in_its_layers(tmp_path):
    config = transformers.Qwen3_5TextConfig.from_pretrained(write_qwen3_5_4b(tmp_path))
    with torch.device("meta"):
        layers = transformers.Qwen3_5ForCausalLM(config).model.layers
    assert round(sum(weight.numel() for weight in layers.parameters()) / 1e9, 1) == 3.6


@pytest.mark.live
@pytest.mark.slow
def test_a_whole_race_runs_on_the_cpu():
    flags = "--cpu --json --rounds 1 --shrink 32 --only stock-dense ours"
    command = [sys.executable, "-m", "benchmarks.race", *flags.split()]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert report["loads"].keys() == LOADS.keys()
    for summary in report["loads"].values():
        assert summary["ratios"]["ours"].keys() == race.COMPARED.keys()
    hits = {load: each["means"]["ours"]["hit_rate"] for load, each in report["loads"].items()}
    assert max(hits[load] for load in ("cold-long", "never")) < 0.3
    assert min(hits[load] for load in ("hit-long", "append", "dropped", "agents")) > 0.6
