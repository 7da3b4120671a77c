"""A conversation returns to its data-parallel rank, and different ones spread."""

import random
from array import array
from collections import Counter

import pytest

from sglang_gdn_cache.affinity import Conversations

IDLE = dict.fromkeys(range(4), 0)
CLOSING, THINK = [1, 2, 3, 4, 2], [5, 2]


def text(length, seed):
    return random.Random(seed).choices(range(10, 50_000), k=length)


def route(conversations, prompt, loads=IDLE, salt=None, named=None):
    return conversations.route(array("q", prompt), (None, salt), loads, named)


@pytest.mark.parametrize("system", [0, 30, 1024, 9000])
@pytest.mark.parametrize("question", [3, 40, 700, 6000])
def test_chats_under_one_system_prompt_spread_and_each_keeps_its_rank(system, question):
    conversations, rng = Conversations(16), random.Random(0)
    chats = [text(system + 16, 0) for _ in range(24)]
    ranks = [[] for _ in chats]
    for _ in range(4):
        for index in rng.sample(range(len(chats)), len(chats)):
            chats[index] += text(rng.randint(question, 2 * question), rng.random()) + CLOSING
            ranks[index].append(route(conversations, chats[index] + THINK))
            chats[index] += text(20, rng.random())
    assert all(len(set(each)) == 1 for each in ranks)
    spread = Counter(each[0] for each in ranks)
    assert len(spread) == 4 and max(spread.values()) <= 10


def test_repeats_edits_and_a_rewritten_last_message_stay():
    conversations, first = Conversations(16), text(2000, 0)
    prompts = [first] * 10 + [first + text(300, seed) for seed in (1, 2, 3)]
    prompts.append(prompts[-1][:-150] + text(400, 4))
    assert {route(conversations, prompt) for prompt in prompts} == {0}


def test_a_conversation_leaves_an_overloaded_rank_and_stays_where_it_went():
    conversations, turns = Conversations(16), [text(500 * n, 0) for n in range(1, 5)]
    loads = [IDLE, {0: 9, 1: 1}, {0: 10, 1: 1}, IDLE]
    assert [route(conversations, *each) for each in zip(turns, loads, strict=True)] == [0, 0, 1, 1]


def test_a_named_rank_is_kept_and_remembered_while_it_is_there():
    conversations = Conversations(16)
    assert route(conversations, text(500, 0), IDLE | {3: 99}, named=3) == 3
    assert route(conversations, text(600, 0)) == 3
    assert route(conversations, text(700, 0), {0: 0, 1: 0}) == 0


def test_a_tenant_neither_follows_nor_moves_anothers_conversation():
    conversations = Conversations(16)
    ranks = [route(conversations, text(500, 0), salt=salt) for salt in "abc"]
    assert ranks == [0, 1, 2]
    assert [route(conversations, text(600, 0), salt=salt) for salt in "cba"] == ranks[::-1]


def test_memory_is_bounded_and_a_conversation_in_use_outlives_the_rest():
    conversations = Conversations(16, capacity=100)
    for turn in range(50):
        assert route(conversations, text(300 + 20 * turn, 0)) == 0
        route(conversations, text(1000, 1 + turn))
        assert len(conversations.landmarks.by_name) <= 100


@pytest.mark.parametrize("length", [0, 1, 64])
def test_a_prompt_may_be_short(length):
    assert route(Conversations(16), text(length, 0)) == 0
