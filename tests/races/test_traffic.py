"""Random traffic leaves no wrong state, race, leak or stall. `open_rig` holds the checks."""

from collections import Counter

import pytest
from hypothesis import example, given

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.reasons import Skip
from tests.races.calls import Forward
from tests.races.scenarios import eventful, examples, play, scenarios

UPSETS = {f"abort in {place}" for place in ("WAITING", "CHUNKED", "PREFILL_LAUNCHED", "DECODING")}


def explore(count, **kind):
    """What happened in `count` scenarios, so that a test can show that it was not idle."""
    seen = Counter()

    @examples(count)
    @example(eventful(**kind))
    @given(scenarios(**kind))
    def holds(scenario):
        rig = play(scenario)
        stats = rig.core.stats
        seen.update(rig.seen + stats.saves + stats.skips)
        seen.update(restores=stats.restores, evictions=stats.evictions)
        seen.update(retractions=sum(req.retracted_stain for req in rig.reqs))
        rows = [row for call in rig.calls if isinstance(call, Forward) for row in call.rows]
        seen.update(verify_snapshots=sum(bool(s.cell) for r in rows for s in r.snapshots))

    holds()
    return set(+seen)


def test_every_order_of_the_streams_gives_the_right_states():
    assert explore(40) >= {"MIXED", "restores", "evictions", "retractions", Place.PROMPT}


def test_verify_steps_give_the_right_states():
    assert explore(20, speculative=True) >= {"verify_snapshots", "restores", "retractions"}


@pytest.mark.slow
@pytest.mark.parametrize("speculative", [False, True])
def test_a_long_search_finds_nothing(speculative):
    places = {Place.PROMPT, Place.BRANCH, Place.HINT, Place.CHUNK, Place.REPLY}
    assert explore(400, speculative=speculative) >= {*UPSETS, *Skip, *places, "MIXED"}
