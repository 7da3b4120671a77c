"""The same traffic to default stock and to us: adding the flag makes nothing worse."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.contestants import DEFAULT, OURS
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from testbed import differential
from testbed.differential import Side

pytestmark = pytest.mark.live

SLACK = 16
EPISODES = dict(differential.episodes())
ROOM = ("--max-mamba-cache-size", 800, "--max-running-requests", 16, "--max-total-tokens", 200_000)
PAGED = [pytest.param((kind, 64), marks=pytest.mark.slow) for kind in ("qwen3_5_vl", "qwen4_exp")]


class Pair:
    def __init__(self, model, page, servers):
        self.page, self.reference, self._servers = page, Reference(model), servers
        self.is_sparse = self.reference.model.config.model_type == "qwen4_exp"

    def play(self, episode, seed):
        """Returns stock's side and ours."""
        sides = [Side(server, random.Random(f"{seed}{self.page}")) for server in self._servers]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(episode, sides))
        return sides


@pytest.fixture(
    scope="module", params=[("qwen3_5_vl", 1), *PAGED], ids=lambda each: "{}-{}".format(*each)
)
def pair(request, tmp_path_factory):
    kind, page = request.param
    model = build_model(tmp_path_factory.mktemp("model"), kind)
    flags = *differential.FLAGS, *ROOM, "--page-size", page
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        servers = [contestant.server(model, *flags) for contestant in (DEFAULT, OURS)]
        yield Pair(model, page, list(pool.map(stack.enter_context, servers)))


@pytest.mark.parametrize("name", EPISODES)
def test_we_answer_what_stock_does_and_cache_no_less(pair, name):
    if pair.is_sparse and name.startswith("streaming"):
        pytest.skip("stock stops at a turn that starts inside a group of index keys")
    stock, ours = pair.play(EPISODES[name], name)
    # Stock keeps a streaming session's row, with its last part of a page. The tree cannot.
    slack = max(SLACK, pair.page - 1) if name.startswith("streaming") else SLACK
    answered = [(a, b) for a, b in zip(stock.answers, ours.answers, strict=True) if a.status == 200]
    assert len(answered) > len(stock.answers) / 2
    assert [(a, b) for a, b in answered if b.status != 200 or b.cached < a.cached - slack] == []
    assert any(own.cached for own in ours.answers)
    assert all(pair.reference.difference(*each) < TOLERANCE for each in ours.judged)


def test_prompts_cut_at_random_cache_no_less_in_total(pair):
    sides = pair.play(differential.cut_prompts, "cuts")
    stock, ours = (sum(answer.cached for answer in side.answers) for side in sides)
    assert ours >= stock > 0
