"""Each launch line of the README and the guide, served with a small model of the same class."""

import re
import shlex
from pathlib import Path

import pytest

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/guide.md")
LAUNCHER = re.compile(r"python3? -m sglang\.launch_server|sglang serve")
SMALL_MODELS = {"Qwen/Qwen3.5-35B-A3B": "qwen3_5_moe_vl"}
"""For each model that a launch line names, the kind that `build_model` builds in its place."""


def launch_lines(page):
    """The arguments of each command in the page's code blocks that starts a server."""
    blocks = (ROOT / page).read_text().split("```")[1::2]
    commands = "\n".join(blocks).replace("\\\n", " ").splitlines()
    return [
        tuple(shlex.split(command[launcher.end() :], comments=True))
        for command in commands
        if (launcher := LAUNCHER.search(command))
    ]


LINES = dict.fromkeys(line for page in PAGES for line in launch_lines(page))


@pytest.mark.parametrize("page", PAGES)
def test_a_launch_line_is_found_in(page):
    assert launch_lines(page)


@pytest.mark.live
@pytest.mark.parametrize("line", LINES, ids=" ".join)
def test_a_launch_line_hits_and_keeps_the_answer(line, tmp_path):
    at = line.index("--model-path")
    model = build_model(tmp_path, SMALL_MODELS[line[at + 1]])
    with Server(model, *line[:at], *line[at + 2 :]) as server:
        client = Client(server)
        prompt = client.tokens(300)
        first = client.ask(prompt, 8, sampling={"ignore_eos": True})
        history = prompt + first["output_ids"]
        next_turn = client.ask(history + client.tokens(20), 4)
        fork = client.ask(prompt[:-4] + client.tokens(20), 4)
    assert cached(first) == 0
    assert cached(next_turn) == len(history) - 1
    assert cached(fork) > len(prompt) / 2
    # SGLang's own cache would hit too, but it writes no report.
    assert next_turn["meta_info"]["gdn_cache"]["reason"] == "hit"
    assert client.worst_error(Reference(model)) < TOLERANCE
