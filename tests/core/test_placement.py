"""Where checkpoints go, at any length, page size and chunk size."""

from itertools import pairwise
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_gdn_cache.core.placement import Boundaries, Place, Placement, Prompt, Saves

quick = settings(derandomize=True, max_examples=200, deadline=None)
PAGES = st.sampled_from([1, 2, 16, 64, 128, 256])


class Step(NamedTuple):
    start: int
    end: int
    saves: Saves


def prefill(placement, prompt, chunk=1 << 20):
    """The forwards of a prefill that is granted every save."""
    points, start, saved, steps = placement.points(prompt), prompt.restored, prompt.restored, []
    while start < prompt.length:
        end = min(start + chunk, prompt.length)
        end = placement.cut(points, start, end) or end
        saves = placement.saves(points, start, end, saved, more=end < prompt.length)
        steps.append(Step(start, end, saves))
        saved = max([saved, *(point.depth for point in saves if point)])
        start = end
    return steps


def depths(steps):
    return [point.depth for step in steps for point in step.saves if point]


@st.composite
def cases(draw, hinted=True, marked=True):
    page, length = draw(PAGES), draw(st.integers(1, 300) | st.integers(1, 20_000))
    depth = st.integers(0, length - 1)
    restored = draw(st.just(0) | depth) // page * page
    marks = sorted(draw(st.tuples(depth, depth, depth)))
    prompt = Prompt(
        length,
        restored,
        shared=max(restored, draw(st.just(0) | depth)),
        boundaries=Boundaries(*marks) if marked and draw(st.booleans()) else Boundaries(),
        hints=tuple(sorted(draw(st.sets(st.integers(1, length), max_size=4 * hinted)))),
    )
    chunk = draw(st.sampled_from([256, 512, 768, 2048, 8192]))
    return Placement(page, tail_tokens=draw(st.sampled_from([16, 1, 100]))), prompt, chunk


def before(placement, prompt, depth, saved):
    """How far short of `depth` the deepest usable checkpoint falls."""
    return depth - max(d for d in [prompt.restored, *saved] if d <= depth)


@quick
@given(cases())
def test_saves_lie_on_pages_and_snapshots_where_the_kernel_has_a_state(case):
    placement, _, _ = case
    steps = prefill(*case)
    for start, end, (snapshot, promotion) in steps:
        assert start < end
        if snapshot:
            assert start < snapshot.depth < end
            assert snapshot.depth % placement.page == (snapshot.depth - start) % 64 == 0
        if promotion:
            assert (promotion.depth, end % placement.page) == (end, 0)
    assert all(a < b for a, b in pairwise(depths(steps)))


@quick
@given(cases())
def test_a_repeated_prompt_restores_within_the_slack(case):
    placement, prompt, _ = case
    if not any(hint > prompt.length - 64 for hint in prompt.hints):
        reach = placement.slack + (64 if prompt.boundaries.reply_start else 0)
        assert before(placement, prompt, prompt.length - 1, depths(prefill(*case))) < reach


@quick
@given(cases())
def test_a_hint_is_met_to_the_page_unless_it_names_the_prompts_end(case):
    placement, prompt, _ = case
    saved = depths(prefill(*case))
    for hint in prompt.hints:
        if prompt.restored < hint <= prompt.length - 64:
            assert before(placement, prompt, hint, saved) < placement.page


@quick
@given(cases(hinted=False))
def test_a_prefix_known_to_be_shared_gets_a_checkpoint_near_its_end(case):
    placement, prompt, _ = case
    reach = placement.split_tokens + 2 * placement.grid + placement.tail_tokens
    if prompt.shared > prompt.restored:
        assert before(placement, prompt, prompt.shared, depths(prefill(*case))) < reach


@quick
@given(cases(hinted=False, marked=False))
def test_a_prompt_with_nothing_shared_costs_no_extra_forward(case):
    placement, prompt, chunk = case
    steps = prefill(placement, Prompt(prompt.length), chunk)
    assert len(steps) == -(-prompt.length // chunk)


@quick
@given(cases())
def test_a_prefill_is_cut_at_most_once_for_each_point_that_is_worth_it(case):
    placement, prompt, _ = case
    worth = sum(point.worth_a_forward for point in placement.points(prompt))
    assert len(prefill(placement, prompt)) <= 1 + worth


@quick
@given(PAGES, st.integers(1, 600), st.integers(0, 600), st.booleans())
def test_a_reply_is_saved_at_its_last_page_and_more_often_only_if_it_may_stop(
    page, first, new_tokens, may_stop
):
    last = first + new_tokens
    saved = [
        d for d in range(first, last + 1) if Placement(page).promotes_in_decode(d, last, may_stop)
    ]
    assert all(depth % page == 0 and depth < last for depth in saved)
    if page == 1:
        assert saved == []
    elif last % page and last // page * page >= first:
        assert saved[-1] == last // page * page
    assert may_stop or len(saved) <= 1


def test_a_first_chat_turn_saves_the_system_prompt_and_the_prompt():
    prompt = Prompt(1000, boundaries=Boundaries(system_end=700, last_message=700, reply_start=990))
    saves = [point for step in prefill(Placement(), prompt) for point in step.saves if point]
    assert [(point.place, point.depth) for point in saves] == [
        (Place.SYSTEM, 700),
        (Place.PROMPT, 956),
    ]


@pytest.mark.parametrize(("chunk", "first"), [(256, [512, 1024]), (2048, [2048, 4096])])
def test_chunk_ends_are_saved_no_closer_than_the_setting(chunk, first):
    assert depths(prefill(Placement(), Prompt(5000), chunk))[:2] == first
