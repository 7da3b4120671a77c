import random
from array import array

import pytest

from sglang_gdn_cache.core.reporting.repeats import Repeat, Repeats


def text(seed, length):
    return random.Random(seed).choices(range(150_000), k=length)


def observe(repeats, *parts, known=0, namespace=None):
    return repeats.observe(array("q", [t for part in parts for t in part]), namespace, known)


@pytest.mark.parametrize("seed", range(20))
def test_what_follows_a_varying_start_is_counted_at_any_shift(seed):
    repeats, head, body = Repeats(), text("head", 300), text(seed, 2000)
    assert observe(repeats, head, text("a", 7), body) == Repeat(0, 0)
    found = observe(repeats, head, text("b", seed + 1), body, text("new", 500), known=300)
    assert found.parted_at == 300
    assert 1750 < found.tokens <= 2000


def test_a_long_prompt_is_compared_in_few_passages():
    repeats, body = Repeats(), text(0, 32_000)
    observe(repeats, [1], body)
    assert len(repeats._recent) < 200
    assert 30_000 < observe(repeats, [2, 3], body).tokens <= 32_000


def test_reordered_blocks_are_repeats():
    repeats, tools = Repeats(), [text(i, 400) for i in range(4)]
    observe(repeats, *tools)
    assert 1100 < observe(repeats, *reversed(tools)).tokens <= 1600


@pytest.mark.parametrize("period", [1, 5, 36])
def test_text_that_repeats_itself_is_found_too(period):
    repeats, body = Repeats(), text(period, period) * (1000 // period)
    assert observe(repeats, [1], body).tokens == 0
    assert observe(repeats, [2, 3], body).tokens > 800


def test_another_namespace_learns_nothing_and_disturbs_nothing():
    repeats, body = Repeats(), text(0, 1000)
    observe(repeats, [1], body, namespace="a")
    assert observe(repeats, [2], body, namespace="b") == Repeat(0, 0)
    assert observe(repeats, [1], body, namespace="c") == Repeat(0, 0)
    assert observe(repeats, [2], body, namespace="a").tokens > 800


def test_the_same_prompt_has_not_parted_though_the_tree_has_lost_it():
    repeats, prompt = Repeats(), text(0, 1000)
    observe(repeats, prompt)
    again = observe(repeats, prompt)
    assert again.tokens == 0
    assert again.parted_at > 940


def test_a_chat_that_quotes_its_own_past_or_an_unrelated_prompt_repeats_nothing():
    repeats, file, other = Repeats(), text("file", 600), text("other", 600)
    observe(repeats, text("a", 900), other)
    observe(repeats, text("b", 100), file)
    assert observe(repeats, text("b", 100), file, [5], file, other, known=700).tokens == 0


def test_old_passages_are_forgotten():
    repeats, body = Repeats(passages=50), text(0, 1000)
    observe(repeats, [1], body)
    for seed in range(1, 5):
        observe(repeats, text(seed, 1000))
    assert observe(repeats, [2], body).tokens == 0


def test_the_tokens_can_still_grow_afterwards():
    tokens = array("q", text(0, 500))
    Repeats().observe(tokens, None, 0)
    tokens.extend([7] * 5000)  # Raises BufferError if a view of the array survives.
    assert len(tokens) == 5500
