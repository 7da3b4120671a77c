"""The multi-turn cache checks in SGLang's own wheel, with their default, exact-hit asserts."""

import json
import random

import pytest

from sglang_gdn_cache.harness.client import Client

pytestmark = pytest.mark.live

KL = 1e-6
REPLY = 24


@pytest.fixture
def checks():
    from sglang.test import kl_multiturn_utils

    return kl_multiturn_utils


@pytest.fixture
def prompts(server):
    client = Client(server)
    return lambda *lengths: [client.tokens(length) for length in lengths]


def test_replies_are_reused_turn_after_turn(server, checks, prompts):
    checks.test_input_output_logprobs_match_helper(
        server.url,
        "small",
        KL,
        prompts(70, 333, 512),
        max_new_tokens=REPLY,
        turn_suffixes=[prompts(5, 64, 90), prompts(31, 1, 130)],
        assert_decode_cached_tokens=checks.default_decode_cache_assert,
    )


def test_a_prefilled_prefix_is_hit_at_its_exact_length(server, checks, prompts):
    prefixes = prompts(70, 333, 512)
    checks.test_input_output_logprobs_match_prefill_cache_hit_helper(
        server.url,
        "small",
        KL,
        prefix_input_ids=prefixes,
        full_input_ids=[a + b for a, b in zip(prefixes, prompts(9, 100, 64), strict=True)],
        max_new_tokens=REPLY,
        turn_suffixes=[prompts(5, 64, 90)],
    )


def test_interleaved_branches_hit_their_own_replies(server, checks, prompts):
    checks.test_input_output_logprobs_match_decode_cache_hit_helper(
        server.url,
        "small",
        KL,
        [stem for stem in prompts(333, 400) for _ in range(2)],
        turn_suffixes=[prompts(5, 64, 90, 17), prompts(31, 1, 130, 8)],
        branches_per_group=2,
        max_new_tokens=REPLY,
    )


def test_rounds_of_clients_hit_all_that_they_sent_before(server, model, tmp_path):
    from sglang.test.kits.cache_hit_kit import run_multiturn_cache_hit_test

    rng = random.Random(0)
    text = lambda: "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=300))  # noqa: E731
    talks = [{"conversations": [{"value": text()}, {"value": text()}]} for _ in range(16)]
    (tmp_path / "talks.json").write_text(json.dumps(talks))
    found = run_multiturn_cache_hit_test(
        server.url, str(model), num_clients=4, dataset_path=str(tmp_path / "talks.json")
    )
    assert found["overall"]["cache_hit_rate"] > 0.5
