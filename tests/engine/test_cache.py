"""The coupling of SGLang's real tree and pools with our slots.

Each rig also checks the invariants after every iteration, and every forward's state at its end.
"""

import pytest
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.reporting.reasons import Skip
from sglang_gdn_cache.core.request import Save
from sglang_gdn_cache.core.slots import Role, StateError
from tests.races.calls import Copy, Forward
from tests.races.rig import SPECULATION, open_rig, slots, text
from tests.races.rules import fences_in


def copies(rig):
    """Each (source, destination) that moved a state's bytes."""
    launches = [call for call in rig.calls if isinstance(call, Copy)]
    pairs = [pair for call in launches for pair in zip(*call[1:], strict=True)]
    return [pair for pair in pairs if pair[0] >= 0]


def free_slots(rig):
    return rig.scheduler.token_to_kv_pool_allocator.state_slots.available_size()


def slot_of(rig, req):
    return rig.index_of(req.gdn.live)


def test_an_insert_leaves_a_checkpoint_near_the_prompts_end_and_one_after_the_reply():
    with open_rig() as rig:
        rig.ask(text(300), new_tokens=10)
        assert rig.depths() == [284, 309]


def test_a_match_shrinks_to_the_deepest_checkpoint():
    with open_rig() as rig:
        first = rig.ask(text(300), new_tokens=10)
        assert rig.ask(rig.next_turn(first)).cached_tokens == 309
        assert rig.ask(text(290) + text(9, seed=1)).cached_tokens == 284
        assert rig.ask(text(283) + text(9, seed=1)).cached_tokens == 0


def test_a_split_leaves_the_checkpoint_with_the_lower_node():
    with open_rig() as rig:
        first = rig.ask(text(50))
        before = rig.checkpoints()
        assert rig.ask(text(30) + text(9, seed=1)).cached_tokens == 0
        assert rig.checkpoints().items() >= before.items()
        assert rig.depths() == [30, 39, 50]
        assert rig.ask(rig.next_turn(first)).cached_tokens == 50


def test_an_eviction_returns_the_slot_and_ends_the_hit():
    with open_rig() as rig:
        first, free = rig.ask(text(50)), free_slots(rig)
        rig.cache.evict(EvictParams(mamba_num=1))
        assert (rig.depths(), free_slots(rig), rig.core.stats.evictions) == ([], free + 1, 1)
        assert rig.ask(rig.next_turn(first)).cached_tokens == 0


def test_a_pin_keeps_the_source_until_the_restoring_step_is_processed():
    with open_rig() as rig:
        rig.submit(rig.next_turn(rig.ask(text(50))), new_tokens=10)
        rig.step()
        rig.cache.evict(EvictParams(mamba_num=1))
        assert rig.depths() == [50]
        rig.step()
        rig.cache.evict(EvictParams(mamba_num=1))
        assert rig.depths() == []


def test_a_duplicate_insert_keeps_the_first_state_and_frees_the_second():
    with open_rig() as rig:
        rig.ask(text(30), new_tokens=4)
        before, free = rig.checkpoints(), free_slots(rig)
        rig.ask(text(30), new_tokens=4)
        assert (rig.checkpoints(), free_slots(rig)) == (before, free)
        assert rig.core.stats.skips == {Skip.EXISTS: 1}


def test_a_flush_forgets_every_checkpoint():
    with open_rig(**slots(6)) as rig:
        first = rig.ask(text(300))
        assert rig.flush()
        assert (rig.depths(), free_slots(rig)) == ([], 6)
        assert rig.ask(rig.next_turn(first)).cached_tokens == 0
        assert rig.depths() == [290, 306]


@pytest.mark.parametrize("field", ["cache_salt", "lora_id"])
def test_no_checkpoint_crosses_a_salt_or_an_adapter(field):
    with open_rig() as rig:
        together = [rig.submit(text(300), **{field: name}) for name in ("one", "two", None)]
        rig.drain()
        assert [req.cached_tokens for req in together] == [0, 0, 0]
        assert rig.depths().count(284) == 3
        assert rig.ask(text(300), **{field: "two"}).cached_tokens == 284
        assert rig.ask(text(300), **{field: "three"}).cached_tokens == 0


def test_a_promotion_at_a_requests_end_moves_no_bytes():
    with open_rig() as rig:
        req = rig.submit(text(20), new_tokens=10)
        rig.step(3)
        held = slot_of(rig, req)
        rig.drain()
        assert rig.checkpoints() == {held: 29}
        assert copies(rig) == []


def test_a_promotion_in_a_prefill_gives_the_node_the_slot_and_restores_once():
    with open_rig({"chunk_tokens": 128}, chunked_prefill_size=128) as rig:
        req = rig.submit(text(215), new_tokens=10)
        rig.step()
        first = next(call for call in rig.calls if isinstance(call, Forward)).rows[0].slot
        replacement = slot_of(rig, req)
        rig.drain()
        assert rig.checkpoints()[first] == 128
        assert copies(rig) == [(first, replacement)]


@pytest.mark.parametrize(("overlap", "depth"), [(True, 25), (False, 24)])
def test_a_stop_token_learnt_a_step_late_publishes_the_deeper_state(overlap, depth):
    with open_rig(disable_overlap_schedule=not overlap) as rig:
        first = rig.ask(text(20), new_tokens=30, stop_after=5)
        assert rig.ask(rig.next_turn(first)).cached_tokens == depth


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_a_request_that_never_decodes_publishes_its_prompt(new_tokens):
    with open_rig() as rig:
        rig.ask(text(20), new_tokens)
        assert rig.depths() == [20]


@pytest.mark.parametrize("overlap", [True, False])
def test_a_reply_that_comes_back_with_another_ending_hits_as_on_stock(overlap):
    with open_rig(disable_overlap_schedule=not overlap) as rig:
        first = rig.ask(text(20), new_tokens=400, stop_after=300)
        history = [*first.origin_input_ids, *first.output_ids_through_stop]
        assert rig.ask(history[:-3] + text(9, seed=1)).cached_tokens == 256


@pytest.mark.parametrize(("page", "depths"), [(1, [256, 305]), (16, [256])])
def test_a_long_reply_holds_one_spare_slot_and_is_never_fenced(page, depths):
    with open_rig(page_size=page, mamba_track_interval=64) as rig:
        req = rig.submit(text(10), new_tokens=400, stop_after=295)
        rig.run_until(lambda: len(req.output_ids) > 290)
        assert (rig.core.ledger.held.total(), rig.depths(), len(copies(rig))) == (2, [], 4)
        assert fences_in(rig.calls) == set()
        rig.drain()
        assert rig.depths() == depths


def test_a_reply_that_reaches_its_limit_is_kept_to_its_last_page():
    with open_rig(page_size=16, mamba_track_interval=64) as rig:
        rig.ask(text(10), new_tokens=295)
        rig.ask(text(10, seed=1), new_tokens=290)
        assert (rig.depths(), len(copies(rig))) == ([256, 256, 288, 304], 4 + 4 + 1)


def test_a_chunk_cut_short_by_a_decode_row_hits_at_its_own_depth():
    with open_rig(page_size=64, enable_mixed_chunk=True, chunked_prefill_size=256) as rig:
        rig.submit(text(5, seed=1), new_tokens=30)
        rig.step(3)
        rig.ask(text(578))
        assert rig.seen["MIXED"] >= 3
        assert rig.ask(text(583)).cached_tokens >= 512


@pytest.mark.parametrize("overlap", [True, False])
def test_a_verify_that_crosses_a_boundary_leaves_a_checkpoint_there(overlap):
    flags = SPECULATION | {"mamba_track_interval": 64, "disable_overlap_schedule": not overlap}
    with open_rig(page_size=64, **flags) as rig:
        first = rig.ask(text(20), new_tokens=130)
        assert rig.depths() == [128]
        assert rig.ask(rig.next_turn(first)).cached_tokens == 128


def test_a_save_is_skipped_when_another_row_saves_the_same_prefix():
    with open_rig() as rig:
        rig.submit(text(100) + text(5, seed=1))
        rig.ask(text(100) + text(5, seed=2))
        assert rig.core.stats.skips == {Skip.DUPLICATE: 1}
        assert rig.depths() == [89, 105, 105]


def test_a_save_is_skipped_before_its_reserve_when_the_prefix_has_a_checkpoint():
    with open_rig({"max_waits": 0}, cuts=True, chunked_prefill_size=256) as rig:
        rig.submit(text(200))
        # It starts beside the first request, and reaches depth 200 after that has finished.
        rig.submit(text(600), hints=[101, 200])
        rig.run_until(lambda: rig.core.stats.skips[Skip.EXISTS])
        assert 200 in rig.depths()
        assert rig.scheduler.chunked_req.gdn.launched_to == 200
        assert rig.scheduler.chunked_req.gdn.pending == []


def test_a_save_is_skipped_off_a_page_boundary():
    with open_rig(page_size=16) as rig:
        rig.ask(text(20), new_tokens=3)
        assert (rig.core.stats.skips, rig.depths()) == ({Skip.UNPROMOTABLE: 1}, [])


def test_a_save_is_skipped_when_every_slot_is_live():
    with open_rig(**slots(2)) as rig:
        rig.submit(text(100, seed=1))
        rig.ask(text(100, seed=2))
        assert rig.core.stats.skips == {Skip.NO_SLOT: 2}
        assert rig.depths() == [100, 100]


def test_a_save_is_skipped_when_it_is_worth_less_than_its_victim():
    with open_rig({"eviction": "greedy-dual"}, **slots(3)) as rig:
        for seed in (1, 2):
            rig.ask(text(2000, seed), hints=[1984])
        rig.ask(text(100))
        assert rig.core.stats.skips[Skip.NOT_WORTH_IT] >= 1
        assert 84 not in rig.depths()


def test_a_save_is_cancelled_by_an_abort_between_reserve_and_publish():
    with open_rig({"chunk_tokens": 128}, chunked_prefill_size=128) as rig:
        req = rig.submit(text(400))
        rig.step()
        assert rig.core.ledger.held[Role.RESERVED] == 1
        rig.abort(req)
        rig.drain()
        assert (rig.core.stats.skips, rig.depths()) == ({Skip.CANCELLED: 1}, [])


def test_a_retracted_request_resumes_from_its_prompts_checkpoint():
    with open_rig() as rig:
        req = rig.submit(text(300), new_tokens=20)
        rig.step(6)
        rig.retract_all()
        rig.step()
        assert req.retracted_stain
        assert rig.scheduler.last_batch.prefix_lens == [284]


@pytest.mark.parametrize("key_length", [16, 24, 48])
def test_no_insert_takes_a_state_under_a_key_of_another_length(key_length):
    with open_rig(page_size=16, checked=False) as rig:
        req = rig.submit(text(60), new_tokens=10)
        rig.step(2)
        ledger = rig.core.ledger
        slot = ledger.adopt(rig.cache.slots.take(), Role.RESERVED)
        ledger.write(slot, 24 if key_length == 24 else 32, step=1)
        with pytest.raises(StateError, match=f"keyed by {key_length} tokens"):
            rig.core.catalog.publish(req.gdn, Save(slot, Place.HINT), key_length)
        assert rig.depths() == []
        ledger.release(slot)


@pytest.mark.parametrize("leave", ["abort", "retract"])
@pytest.mark.parametrize("iterations", range(8))
def test_a_request_may_leave_in_any_step(leave, iterations):
    """Three promoted chunks, then decode steps around a save at depth 320."""
    with open_rig(
        {"chunk_tokens": 1}, page_size=16, mamba_track_interval=64, chunked_prefill_size=128
    ) as rig:
        req = rig.submit(text(318), new_tokens=8)
        rig.step(iterations)
        rig.abort(req) if leave == "abort" else rig.retract_all()
        rig.drain()
        assert rig.core.ledger.held.total() == len(rig.depths())
        deepest = max(rig.depths(), default=0)
        assert rig.ask(rig.model.tokens[req.rid]).cached_tokens == deepest


@pytest.mark.parametrize("flags", [{"page_size": 16}, SPECULATION])
def test_a_reply_that_sglang_strips_from_the_cache_is_never_published(flags):
    with open_rig(strip_thinking_cache=True, mamba_track_interval=64, **flags) as rig:
        req = rig.submit(text(100), new_tokens=60, stop_after=50)
        req.reasoning_tokens = 1
        rig.drain()
        assert rig.depths() == [84 // rig.cache.page_size * rig.cache.page_size]


def test_a_slot_that_the_cache_does_not_know_is_an_error():
    with open_rig() as rig:
        rig.ask(text(300))
        slots = rig.cache.slots
        slot, index = next(iter(slots.indices.items()))
        assert slots.id_of(index) == slot
        with pytest.raises(StateError, match="never gave it"):
            rig.cache.tree.freed_by_tree(index.clone())
        with pytest.raises(StateError, match="still in use"):
            slots.adopt(index)
