"""A conversation's header travels from HTTP to the scheduler, and there changes what is evicted."""

import random

import pytest
import requests

from sglang_gdn_cache.harness.client import random_tokens
from sglang_gdn_cache.harness.server import Server

pytestmark = [pytest.mark.live, pytest.mark.slow]


def test_the_prefix_that_a_conversation_left_goes_before_an_older_one(model):
    def cached(seed, name):
        body = {"prompt": random_tokens(random.Random(seed), 1000), "max_tokens": 1}
        headers = {"X-Correlation-ID": name} if name else {}
        reply = requests.post(
            f"{server.url}/v1/completions", json=body, headers=headers, timeout=60
        )
        return reply.json()["choices"][0]["gdn_cache"]["restored"]

    found = []
    with Server(model, "--enable-gdn-cache", "--max-total-tokens", 3300) as server:
        for first, names in (0, "abbc"), (10, [None] * 4):
            server.flush()
            for seed, name in enumerate(names, first):
                cached(seed, name)
            found.append(cached(first, names[0]) > 900)
    assert found == [True, False]
