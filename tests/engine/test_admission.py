"""Who is admitted to a prefill batch, with which slot, and where a prefill is cut."""

import pytest

from sglang_gdn_cache.core.slots import Role
from tests.races.calls import Forward
from tests.races.rig import open_rig, slots, text


def forwards(rig, req):
    rows = [row for call in rig.calls if isinstance(call, Forward) for row in call.rows]
    return [(row.start, row.end) for row in rows if row.rid == req.rid]


@pytest.mark.parametrize("page", [1, 64])
def test_every_slot_can_hold_a_running_request(page):
    with open_rig(page_size=page, **slots(32)) as rig:
        for seed in range(40):
            rig.submit(text(100, seed), new_tokens=12)
        rig.step(6)
        assert len(rig.scheduler.last_batch.reqs) == rig.core.ledger.held[Role.LIVE] == 32
        assert len(rig.scheduler.waiting_queue) == 8


def test_a_decoding_request_holds_one_slot_and_no_pin():
    with open_rig() as rig:
        rig.submit(rig.next_turn(rig.ask(text(300))) + text(200), new_tokens=20)
        rig.step(4)
        assert (
            rig.core.ledger.held[Role.LIVE],
            rig.core.saves.borrowed,
            rig.cache.mamba_protected_size(),
        ) == (1, 0, 0)


def test_a_newcomer_evicts_a_checkpoint_rather_than_queue():
    with open_rig(**slots(2)) as rig:
        rig.ask(text(20, seed=1))
        rig.ask(text(20, seed=2))
        rig.submit(text(20, seed=3), new_tokens=5)
        rig.step()
        assert (rig.core.stats.evictions, len(rig.scheduler.waiting_queue)) == (1, 0)


@pytest.mark.parametrize("eviction", ["learned", "greedy-dual", "lru"])
@pytest.mark.parametrize("inner_node", [False, True])
def test_a_request_takes_over_its_hit_when_no_other_slot_is_left(eviction, inner_node):
    with open_rig({"eviction": eviction}, **slots(2)) as rig:
        first = rig.ask(text(20))
        [hit] = rig.checkpoints()
        follow_up = rig.next_turn(first)
        rig.submit(follow_up + text(9) if inner_node else text(20, seed=1), new_tokens=50)
        rig.step(3)
        restores = rig.core.stats.restores
        req = rig.submit(follow_up, new_tokens=5)
        rig.step()
        assert (req.cached_tokens, rig.index_of(req.gdn.live)) == (20, hit)
        assert (rig.depths(), rig.core.stats.restores) == ([], restores)


def test_a_request_refused_for_a_borrowed_slot_runs_as_soon_as_it_is_back():
    with open_rig(**slots(2)) as rig:
        rig.submit(text(100), new_tokens=50)
        rig.step()
        late = rig.submit(text(20, seed=1))
        rig.step(4)
        assert late.finished()


def test_requests_that_share_a_prefix_compute_it_once():
    with open_rig() as rig:
        reqs = [rig.submit(text(640) + text(100, seed)) for seed in range(1, 5)]
        rig.drain()
        assert [req.cached_tokens for req in reqs] == [0, 640, 640, 640]


def test_a_waiting_request_lets_unrelated_ones_pass():
    with open_rig() as rig:
        leader, _, other = rig.submit(text(640)), rig.submit(text(640)), rig.submit(text(9, 1))
        rig.step()
        assert rig.scheduler.last_batch.reqs == [leader, other]


def test_nobody_waits_when_waits_are_off():
    with open_rig({"max_waits": 0}) as rig:
        reqs = [rig.submit(text(640) + text(100, seed)) for seed in range(1, 4)]
        rig.step()
        assert rig.scheduler.last_batch.reqs == reqs


def test_a_request_stops_waiting_when_its_leader_is_aborted():
    with open_rig(chunked_prefill_size=256) as rig:
        leader, follower = rig.submit(text(700)), rig.submit(text(700))
        rig.step()
        rig.abort(leader)
        rig.step()
        assert rig.scheduler.last_batch.reqs == [follower]


@pytest.mark.parametrize("page", [1, 16])
def test_every_row_of_a_batch_saves_at_all_of_its_hints_in_one_forward(page):
    hints = [17, 101, 222, 399]
    with open_rig(page_size=page, max_mamba_cache_size=32) as rig:
        reqs = [rig.submit(text(400, seed), hints=hints) for seed in range(4)]
        rig.drain()
        assert rig.seen["EXTEND"] == 1
        assert all(forwards(rig, req) == [(0, 400)] for req in reqs)
        assert all(rig.depths().count(hint // page * page) == 4 for hint in hints)


def test_a_newcomer_and_its_prompt_take_the_slots_of_standbys():
    with open_rig(mamba_track_interval=64, **slots(4)) as rig:
        for seed in 1, 2:
            rig.submit(text(60, seed), new_tokens=30)
        rig.step(10)
        assert len(rig.core.saves.standbys) == 2
        rig.submit(text(100), new_tokens=3)
        rig.step(2)
        assert (rig.core.saves.standbys, rig.depths()) == ({}, [84])


def test_where_prefills_are_cut_a_hint_off_the_snapshot_grid_cuts_the_prefill():
    with open_rig(cuts=True) as rig:
        assert forwards(rig, rig.ask(text(400), hints=[101])) == [(0, 101), (101, 400)]
        assert rig.ask(text(101) + text(9, seed=1)).cached_tokens == 101


def test_a_prefill_is_not_cut_for_a_save_that_has_no_slot():
    with open_rig(cuts=True, **slots(2)) as rig:
        rig.submit(text(5, seed=1), new_tokens=20)
        rig.step()
        req = rig.ask(text(400), hints=[101])
        assert forwards(rig, req) == [(0, 400)]


def test_middle_chunks_end_on_a_page_beside_decode_rows():
    with open_rig(page_size=64, enable_mixed_chunk=True, chunked_prefill_size=256) as rig:
        rig.submit(text(5, seed=1), new_tokens=30)
        rig.step(3)
        *middle, _ = forwards(rig, rig.ask(text(900)))
        assert len(middle) >= 3
        assert all(end % 64 == 0 for _, end in middle)


def test_a_preempted_request_gives_its_slot_to_one_of_higher_priority():
    with open_rig(enable_priority_scheduling=True, **slots(2)) as rig:
        low = [rig.submit(text(20, seed), new_tokens=40, priority=0) for seed in (1, 2)]
        rig.step(3)
        high = rig.submit(text(20, seed=3), priority=100)
        rig.step(3)
        assert high.finished()
        assert sum(req.retracted_stain for req in low) == 1
