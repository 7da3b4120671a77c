"""Where checkpoints go when a forward has one snapshot, at any length, page size and chunk size."""

from itertools import pairwise

import pytest
from hypothesis import given

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.core.placement.exact import Place, Prompt
from sglang_gdn_cache.core.placement.grid import GridPlacement
from tests.core.prefills import before, cases, depths, prefill, quick, targets


@quick
@given(cases(GridPlacement))
def test_saves_lie_on_pages_and_snapshots_where_the_kernel_has_a_state(case):
    placement, _, _ = case
    steps = prefill(*case)
    for start, end, (snapshots, promotion) in steps:
        assert start < end and len(snapshots) <= 1
        for snapshot in snapshots:
            assert start < snapshot.depth < end
            assert snapshot.depth % placement.page == (snapshot.depth - start) % 64 == 0
        if promotion:
            assert (promotion.depth, end % placement.page) == (end, 0)
    assert all(a < b for a, b in pairwise(depths(steps)))


@quick
@given(cases(GridPlacement))
def test_a_repeated_prompt_restores_within_the_slack(case):
    placement, prompt, _ = case
    if not any(hint > prompt.length - 64 for hint in prompt.hints):
        reach = placement.slack + (64 if prompt.boundaries.reply_start else 0)
        assert before(placement, prompt, prompt.length - 1, depths(prefill(*case))) < reach


@quick
@given(cases(GridPlacement))
def test_a_hint_is_met_to_the_page_unless_it_names_the_prompts_end(case):
    placement, prompt, _ = case
    saved = depths(prefill(*case))
    for hint in prompt.hints:
        if prompt.restored < hint <= prompt.length - 64:
            assert before(placement, prompt, hint, saved) < placement.page


@quick
@given(cases(GridPlacement, hinted=False))
def test_a_prefix_known_to_be_shared_gets_a_checkpoint_near_its_end(case):
    placement, prompt, _ = case
    reach = placement.worthwhile_tokens + 2 * placement.grid + placement.tail_tokens
    if prompt.shared > prompt.restored:
        assert before(placement, prompt, prompt.shared, depths(prefill(*case))) < reach


@quick
@given(cases(GridPlacement, hinted=False, starts=False))
def test_a_prompt_with_nothing_shared_costs_no_extra_forward(case):
    placement, prompt, chunk = case
    steps = prefill(placement, Prompt(prompt.length), chunk)
    assert len(steps) == -(-prompt.length // chunk)


@quick
@given(cases(GridPlacement))
def test_a_prefill_is_cut_at_most_once_for_each_point_that_is_worth_it(case):
    placement, prompt, _ = case
    worth = sum(target.worth_a_forward for target in placement.targets(prompt))
    assert len(prefill(placement, prompt)) <= 1 + worth


def test_a_first_chat_turn_saves_the_system_prompt_and_the_prompt():
    prompt = Prompt(1000, boundaries=Boundaries(system_end=700, last_message=700, reply_start=990))
    saves = targets(prefill(GridPlacement(), prompt))
    assert [(target.place, target.depth) for target in saves] == [
        (Place.SYSTEM, 700),
        (Place.PROMPT, 956),
    ]


@pytest.mark.parametrize(("chunk", "first"), [(256, [512, 1024]), (2048, [2048, 4096])])
def test_chunk_ends_are_saved_no_closer_than_the_setting(chunk, first):
    assert depths(prefill(GridPlacement(), Prompt(5000), chunk))[:2] == first
