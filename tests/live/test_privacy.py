"""A reply tells a client nothing of another's prompts, beyond a prefix that they share."""

import random

import pytest

from sglang_gdn_cache.harness.client import random_tokens
from testbed import metrics

pytestmark = pytest.mark.live


def tokens(seed, count):
    return random_tokens(random.Random(seed), count)


def told(server, prompt, **fields):
    meta = server.generate(prompt, 1, logprobs=False, **fields)["meta_info"]
    return meta["cached_tokens"], meta["gdn_cache"]


def lost_to_variation(server):
    metrics.settle(server)
    samples = metrics.samples(server, "sglang:gdn_cache_tokens_lost_total")
    return sum(sample.value for sample in samples if sample.labels["reason"] == "varies_early")


def form(value):
    return tokens("form", 150) + value + tokens("rest", 150)


def test_guesses_at_a_value_in_anothers_prompt_all_get_the_same_reply(server):
    server.flush()
    before, secret = lost_to_variation(server), tokens(7, 3)
    told(server, tokens("private", 200) + form(secret))
    replies = [told(server, [guess] * 8 + form(tokens(guess, 3))) for guess in range(20)]
    assert replies == [(0, {"kv_matched": 0, "restored": 0, "reason": "new_prompt"})] * 20
    assert lost_to_variation(server) > before + 20 * 150


@pytest.mark.parametrize(("mine", "theirs"), [("a", "b"), ("a", None), (None, "b")])
def test_no_reply_depends_on_the_content_of_another_salts_prompts(server, mine, theirs):
    def prompts(seed):
        body = tokens(seed, 400)
        return [body, body, body[:250] + tokens(1, 90), [1, *body], body + tokens(2, 70)]

    def replies(their_seed):
        server.flush()
        found = []
        for own, other in zip(prompts(0), prompts(their_seed), strict=True):
            told(server, other, cache_salt=theirs)
            found.append(told(server, own, cache_salt=mine))
        return found

    beside_the_same_text = replies(0)
    assert beside_the_same_text == replies(9)
    assert ["repeated" in report for _, report in beside_the_same_text].count(True) == bool(mine)
