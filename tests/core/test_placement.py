"""Where checkpoints go, at any length, page size and chunk size."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.core.placement.exact import Place, Placement, Prompt
from tests.core.prefills import PAGES, before, cases, depths, prefill, quick, targets


def placed(prompt):
    return [(target.place, target.depth) for target in targets(prefill(Placement(), prompt))]


@quick
@given(cases(Placement))
def test_saves_lie_on_pages_and_cost_no_forward(case):
    placement, prompt, chunk = case
    steps = prefill(*case)
    assert len(steps) == -((prompt.restored - prompt.length) // chunk)
    assert all(depth % placement.page == 0 for depth in depths(steps))
    assert all(a < b for a, b in pairwise([prompt.restored, *depths(steps)]))


@quick
@given(cases(Placement))
def test_every_hint_is_met_to_the_page(case):
    placement, prompt, _ = case
    saved = depths(prefill(*case))
    for hint in prompt.hints:
        assert hint <= prompt.restored or before(placement, prompt, hint, saved) < placement.page


@quick
@given(cases(Placement, starts=False))
def test_a_repeated_prompt_and_a_shared_prefix_restore_within_the_slack(case):
    placement, prompt, _ = case
    for depth in prompt.length - 1, prompt.shared:
        short = before(placement, prompt, depth, depths(prefill(*case)))
        assert short < placement.slack + placement.page


def test_a_chat_turn_saves_its_system_prompt_its_last_message_and_where_the_next_turn_parts():
    bounds = Boundaries(system_end=30, last_message=530, reply_start=990, reply_header=3)
    assert placed(Prompt(995, boundaries=bounds)) == [
        (Place.SYSTEM, 30),
        (Place.MESSAGE, 530),
        (Place.PROMPT, 993),
    ]


def test_a_prompt_that_ends_with_its_header_can_be_sent_again():
    bounds = Boundaries(reply_start=990, reply_header=3)
    assert placed(Prompt(993, boundaries=bounds)) == [(Place.PROMPT, 992)]


def test_a_message_just_past_the_restore_gets_no_slot():
    bounds = Boundaries(system_end=30, last_message=502, reply_start=990)
    assert placed(Prompt(995, restored=500, boundaries=bounds)) == [(Place.PROMPT, 990)]


@pytest.mark.parametrize(
    ("shared", "system_end", "branches"),
    [(40, None, [40]), (501, None, [485, 501]), (501, 497, [497]), (999, None, [984])],
)
def test_a_branch_is_saved_where_prompts_part_and_short_of_what_chance_may_add(
    shared, system_end, branches
):
    saves = placed(Prompt(1000, shared=shared, boundaries=Boundaries(system_end)))
    assert [depth for place, depth in saves if place is Place.BRANCH] == branches


@pytest.mark.parametrize(("chunk", "first"), [(256, [512, 1024]), (2048, [2048, 4096])])
def test_chunk_ends_are_saved_no_closer_than_the_setting(chunk, first):
    assert depths(prefill(Placement(), Prompt(5000), chunk))[:2] == first


@quick
@given(cases(Placement))
def test_a_prompt_leaves_a_checkpoint_within_16_tokens_of_stocks(case):
    placement, prompt, _ = case
    stocks = prompt.length // placement.grid * placement.grid
    assert max([prompt.restored, *depths(prefill(*case))]) >= stocks - 16


@quick
@given(PAGES, st.integers(1, 600), st.integers(0, 900))
def test_a_reply_is_saved_where_stock_does_and_at_its_last_page(page, first, new_tokens):
    last, saved, depth = first + new_tokens, [], first
    while target := Placement(page).reply_target(depth, last):
        saved.append(target.depth)
        depth = target.depth + 1
    stocks = [depth for depth in range(first, last) if depth % 256 == 0]
    last_page = [depth for depth in range(first, last) if depth == last // page * page]
    assert saved == sorted({*stocks, *last_page})
