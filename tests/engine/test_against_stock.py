"""The same seeded traffic through SGLang's scheduler, with stock's default cache and with ours.

No model runs, so this covers many more lengths than `tests/live/test_differential.py` can.
"""

import logging
import random
from itertools import count
from unittest import mock

import pytest
import torch
from sglang.srt.managers.io_struct import AbortReq

from sglang_gdn_cache.engine.launch import prefill
from testbed.modelless import generate_request, scheduler_with
from testbed.turns import result_of

pytestmark = pytest.mark.heavy

SIZES = {
    "max_running_requests": 8,
    "max_mamba_cache_size": 2048,
    "max_total_tokens": 1 << 20,
    "context_length": 8192,
    "chunked_prefill_size": 1024,
}
WORD = 7


class Side:
    def __init__(self, scheduler):
        self.scheduler, self._ids = scheduler, count()

    def ask(self, *prompts, reply=1, abort=False):
        """Send the prompts at once. Returns the tokens that each found cached."""
        scheduler = self.scheduler
        sampling = {"max_new_tokens": reply + 2000 * abort, "ignore_eos": True}
        sent = [generate_request(f"{next(self._ids)}.", each, sampling) for each in prompts]
        scheduler.process_input_requests(sent)
        reqs = list(scheduler.waiting_queue)
        if abort:
            scheduler.run_while(lambda: len(reqs[0].output_ids) < reply)
            scheduler.process_input_requests([AbortReq(rid=reqs[0].rid)])
        scheduler.run_while(lambda: not scheduler.is_fully_idle())
        return [req.cached_tokens for req in reqs]


def forward(batch, **_):
    return result_of(torch.full((len(batch.reqs),), WORD))


def on_both(traffic, page, cuts=False):
    found = []
    logging.disable(logging.WARNING)
    try:
        for ours in (False, True):
            with (
                mock.patch.object(prefill, "cuts", lambda _: cuts),
                scheduler_with(forward, ours, True, page_size=page, **SIZES) as scheduler,
            ):
                found.append(list(traffic(Side(scheduler), random.Random(page))))
    finally:
        logging.disable(logging.NOTSET)
    return found


def text(rng, length):
    return rng.choices(range(10, 30_000), k=length)


def length_of(rng):
    """Most are near a multiple of 64, where the two caches round differently."""
    near = 64 * rng.choice((0, 1, 1, 2, 8, 16, 17)) + rng.randint(-2, 20)
    return max(1, rng.choice((near, near, rng.randint(1, 1500))))


def conversations(side, rng):
    for _ in range(30):
        prompt = text(rng, length_of(rng))
        for _ in range(3):
            reply, abort = rng.choice((1, 1, 2, 20, 70)), rng.random() < 0.1
            copies = 1 if abort else rng.choice((1, 1, 1, 3))
            for cached in side.ask(*[prompt] * copies, reply=reply, abort=abort):
                yield len(prompt), cached
            prompt = rng.choice(
                (prompt, prompt + text(rng, length_of(rng)), prompt + [WORD] * reply + text(rng, 9))
            )


def cut_prompts(side, rng):
    for _ in range(15):
        whole = text(rng, rng.randint(100, 2500))
        side.ask(whole)
        for _ in range(4):
            yield from side.ask(whole[: rng.randrange(len(whole))] + text(rng, rng.randint(1, 90)))


@pytest.mark.parametrize(
    ("cuts", "slack"),
    # A row that has one snapshot takes it before the prompt's tail, up to 64 tokens sooner.
    [(False, 16), pytest.param(True, 16 + 64, marks=pytest.mark.slow)],
    ids=["snapshots", "cuts"],
)
@pytest.mark.parametrize("page", [1, 64])
def test_a_prompt_that_holds_an_earlier_one_caches_no_less_than_on_stock(page, cuts, slack):
    stock, ours = on_both(conversations, page, cuts)
    assert sum(cached > 0 for _, cached in stock) > len(stock) / 3
    pairs = zip(stock, ours, strict=True)
    assert [(theirs, own) for theirs, own in pairs if own[1] < theirs[1] - slack] == []


@pytest.mark.parametrize("page", [1, 64])
def test_prompts_cut_at_random_cache_no_less_in_total(page):
    stock, ours = on_both(cut_prompts, page)
    assert sum(ours) >= sum(stock) > 0


def second(first, again, **options):
    def traffic(side, rng):
        prompt = text(rng, first)
        side.ask(prompt, **options)
        return side.ask((prompt + [WORD] * again)[:again])

    return traffic


@pytest.mark.parametrize(
    ("traffic", "page", "expected"),
    [
        pytest.param(second(300, 801, reply=500, abort=True), 64, 768, id="an aborted reply"),
        pytest.param(second(65, 65), 1, 64, id="65 tokens again"),
        pytest.param(second(79, 90, reply=5), 64, 64, id="a turn after 79 tokens"),
        pytest.param(second(520, 520), 64, 512, id="just past a page"),
    ],
)
def test_we_cache_what_stock_does_for(traffic, page, expected):
    assert on_both(traffic, page) == [[expected], [expected]]
