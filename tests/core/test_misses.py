"""The records that let a miss name its reason."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason
from sglang_gdn_cache.core.request import Request
from tests.core.world import text


def request(tokens, salt=None):
    made = Request("", array("q", tokens), len(tokens))
    made.enter(None, salt)
    return made


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(st.integers(1, 3000), max_size=8), st.integers(0, 3000), st.integers(0, 3000))
def test_the_deepest_record_in_range_is_found(depths, restored, limit):
    evidence, req = Evidence(History()), request(text(3000))
    for depth in depths:
        evidence.record(evidence.signature_of(req, depth), Reason.EVICTED)
    in_range = [Loss(depth, Reason.EVICTED) for depth in depths if restored < depth <= limit]
    assert evidence.deepest(req, restored, limit) == max(in_range, default=None)


def test_a_record_belongs_to_its_whole_prefix_and_its_salt():
    evidence, tokens = Evidence(History()), text(300)
    evidence.record(evidence.signature_of(request(tokens), 200), Reason.EVICTED)
    assert evidence.deepest(request(tokens[:200] + text(50, seed=1)), 0, 249).depth == 200
    assert evidence.deepest(request([tokens[0] + 1, *tokens[1:]]), 0, 299) is None
    assert evidence.deepest(request(tokens, salt="other"), 0, 299) is None


def test_prompts_of_one_length_and_ending_each_keep_their_record():
    evidence, reqs = Evidence(History()), [request([first, *text(300)]) for first in range(40)]
    for req in reqs:
        evidence.record(evidence.signature_of(req, 200), Reason.EVICTED)
    assert all(evidence.deepest(req, 0, 299) for req in reqs)


def test_the_latest_reason_wins():
    evidence, req = Evidence(History()), request(text(300))
    evidence.record(evidence.signature_of(req, 200), Reason.SAVE_SKIPPED)
    evidence.record(evidence.signature_of(req, 200), Reason.EVICTED)
    assert evidence.deepest(req, 0, 299).reason is Reason.EVICTED


def test_the_oldest_records_make_room():
    evidence, reqs = (
        Evidence(History(), capacity=4),
        [request(text(100, seed)) for seed in range(6)],
    )
    for req in reqs:
        evidence.record(evidence.signature_of(req, 64), Reason.EVICTED)
    assert [bool(evidence.deepest(req, 0, 99)) for req in reqs] == [False] * 2 + [True] * 4
