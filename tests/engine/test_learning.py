"""The policy on SGLang's real tree, before it has learned anything and after a flush."""

import pytest

from tests.races.rig import open_rig, text


@pytest.mark.parametrize(("reply", "keeps_replies"), [(1, True), (8, True), (8, False)])
def test_ten_growing_chats_on_sixteen_slots_all_hit_from_the_first_round(reply, keeps_replies):
    with open_rig(checked=False, max_mamba_cache_size=16, max_total_tokens=32768) as rig:
        chats = [rig.ask(text(300, seed), reply) for seed in range(10)]
        for turn in range(1, 6):
            for number, last in enumerate(chats):
                history = [*last.origin_input_ids, *(last.output_ids if keeps_replies else ())]
                chats[number] = rig.ask(history + text(200, 100 * turn + number), reply)
                assert chats[number].cached_tokens >= len(last.origin_input_ids) - 16


def hits_after_a_flush(lessons):
    """Short prompts come back after 22 requests, past what recency can keep in eight slots."""
    with open_rig(checked=False, max_mamba_cache_size=8) as rig:
        hits = 0
        for tick in range(-lessons, 80):
            if tick == 0:
                assert rig.flush()
                hits = 0
            if tick % 4 == 0:
                rig.ask(text(60, tick + lessons))
            elif tick % 4 == 2:
                hits += rig.ask(text(70, tick + lessons - 22)).cached_tokens > 0
            else:
                rig.ask(text(600, tick + lessons))
        return hits


@pytest.mark.slow
def test_what_was_learned_survives_flush_cache():
    assert hits_after_a_flush(lessons=0) <= 2
    assert hits_after_a_flush(lessons=240) >= 10
