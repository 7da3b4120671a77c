"""Traffic that never returns makes one save for each prompt, and chats that follow it still hit."""

import pytest

from sglang_gdn_cache.core.eviction import reuse
from sglang_gdn_cache.core.placement.exact import Place
from tests.races.rig import open_rig, text

POOL = {"max_mamba_cache_size": 32, "max_total_tokens": 1 << 14, "chunked_prefill_size": 512}


def one_offs(rig, count, first_seed=1000):
    for seed in range(first_seed, first_seed + count, 4):
        for each in range(4):
            rig.submit(text(600, seed + each), 2)
        rig.drain()


@pytest.fixture(scope="module")
def after_one_offs():
    with open_rig(checked=False, **POOL) as rig:
        one_offs(rig, reuse.DROUGHT + 4)
        before = rig.core.stats.saves.copy()
        one_offs(rig, 400, first_seed=2000)
        yield rig, rig.core.stats.saves - before


def test_each_one_off_prompt_is_saved_once(after_one_offs):
    assert after_one_offs[1] == {Place.PROMPT: 400}


def test_chats_that_arrive_among_one_offs_hit_and_get_all_their_saves_again(after_one_offs):
    rig, _ = after_one_offs
    chats = []
    for seed in range(4):  # Short, so that the tokens they save would not earn them a slot.
        chats.append(rig.ask(text(120, seed), 20))
        one_offs(rig, 4, first_seed=5000 + 4 * seed)
    chats = [rig.ask(rig.next_turn(chat), 20) for chat in chats]
    assert [chat.gdn.report_json()["restored"] for chat in chats] == [104] * 4
    chats = [rig.ask(rig.next_turn(chat), 20) for chat in chats]
    assert all(chat.gdn.report_json()["restored"] >= 164 for chat in chats)


def test_a_document_that_keeps_coming_back_outlasts_the_one_offs():
    with open_rig(checked=False, **POOL) as rig:
        restored = [rig.ask(text(500) + text(100, 99)).cached_tokens]
        for visit in range(9):
            restored.append(rig.ask(text(500) + text(100, 1 + visit)).cached_tokens)
            one_offs(rig, 40, first_seed=1000 + 40 * visit)
        assert rig.core.policy.in_drought and min(restored[-3:]) >= 480


def test_a_prompt_too_short_for_a_save_keeps_that_of_its_reply(monkeypatch):
    monkeypatch.setattr(reuse, "DROUGHT", 0)
    with open_rig() as rig:
        one_offs(rig, 24)
        chat = rig.ask(text(30), 100)
        assert rig.core.policy.in_drought
        assert rig.ask(rig.next_turn(chat)).gdn.report_json()["restored"] >= 129


def test_with_memory_to_spare_a_reply_is_saved_whatever_came_before(monkeypatch):
    monkeypatch.setattr(reuse, "DROUGHT", 0)
    with open_rig() as rig:
        chat = rig.ask(text(100), 200)
        assert rig.ask(rig.next_turn(chat)).gdn.report_json()["restored"] >= 299
