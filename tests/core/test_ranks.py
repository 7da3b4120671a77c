"""Ranks must evict alike, though each process hashes strings in its own way."""

from unittest import mock

import pytest

from sglang_gdn_cache.core.eviction import POLICIES
from testbed.hash_seeds import on_two_ranks
from tests.core.test_eviction import hits_with_one_off_prompts


def victims():
    """Those of each policy, and of one that breaks its ties by a hash."""
    policy = POLICIES["greedy-dual"]
    score = policy._score

    def by_hash(self, checkpoint, *rest):
        return score(self, checkpoint, *rest) + hash(str(checkpoint.key)) % 1000 * 1e-9

    sound = [hits_with_one_off_prompts(name, 1) for name in POLICIES]
    with mock.patch.object(policy, "_score", by_hash):
        return sound, hits_with_one_off_prompts("greedy-dual", 1)


@pytest.mark.heavy
def test_two_ranks_evict_in_the_same_order():
    (first, first_faulty), (second, second_faulty) = on_two_ranks(victims)
    assert first == second
    assert first_faulty != second_faulty
