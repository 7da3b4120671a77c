"""`doctor` on each published launch line, with a small model and the CPU in place of its own."""

import argparse
import functools
import shlex

import pytest

from sglang_gdn_cache.cpu.model import build_model
from testbed.drafts import build_draft
from tests.cli.recipes import PAGES, shipped

# They belong to a card or a checkpoint. SGLang refuses them here, and no row of modes reads them.
OF_THE_HARDWARE = (
    *("--model-path", "--speculative-draft-model-path", "--device", "--quantization"),
    *("--attention-backend", "--speculative-draft-attention-backend", "--moe-runner-backend"),
    *("--context-length", "--qsa-indexer-dtype", "--ple-offload-backend"),
)
# What a line may have that is refused, by the start of the name that the refusal gives.
REFUSED = {
    "--disable-radix-cache": "--disable-radix-cache",
    "--enable-amd-monokernel": "--enable-amd-monokernel",
    "--linear-attn-verify-backend aiter": "--linear-attn-*-backend",
}


@pytest.fixture(scope="module")
def on_a_cpu(tmp_path_factory):
    build = functools.cache(lambda kind: build_model(tmp_path_factory.mktemp(kind), kind))
    draft = build_draft(tmp_path_factory.mktemp("draft"), build("qwen3_5_mtp"), "DSPARK")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in OF_THE_HARDWARE:
        parser.add_argument(flag)

    def launch(recipe):
        dropped, flags = parser.parse_known_args(shlex.split(recipe.flags))
        if dropped.speculative_draft_model_path:
            flags += ["--speculative-draft-model-path", draft]
        return "--model-path", build(recipe.kind), "--device", "cpu", *flags

    return launch


@pytest.mark.parametrize(
    "recipe",
    [*PAGES, *(pytest.param(each, marks=pytest.mark.slow, id=each.name) for each in shipped())],
    ids=lambda recipe: recipe.name,
)
def test_a_line_starts_or_is_told_which_flag_to_drop(recipe, on_a_cpu, doctor):
    flags = recipe.flags
    for flag in filter(flags.__contains__, REFUSED):
        assert (
            f"does not work with {REFUSED[flag]}" in doctor(*on_a_cpu(recipe))["problem"]["flags"]
        )
        flags = flags.replace(flag, "")
    assert doctor(*on_a_cpu(recipe._replace(flags=flags)))["problem"] == {}
