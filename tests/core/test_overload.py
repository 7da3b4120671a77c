import random
from array import array

import pytest

from sglang_gdn_cache.core.eviction import POLICIES
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.overload.contexts import Capacity
from sglang_gdn_cache.core.overload.gate import Gate
from sglang_gdn_cache.core.overload.pauses import Pauses
from sglang_gdn_cache.core.placement.exact import Place
from tests.core.world import record

SIZE, PAUSE, BOUND = 10_000, 1.0, 300


class Load:
    """Agent 0 runs on. The others take turns, each of which is prefilled at 1 ms a token."""

    def __init__(self, agents=4, room=4.9, returns=True, shared=0, capacity=None):
        self.gate = Gate(capacity or Capacity(int(room * SIZE)), BOUND, History())
        self.now, self._shared, self.requests = 0.0, shared, {}
        self.long = self.start(0)
        for turn in range(10):
            names = [agent + 100 * turn * (not returns) for agent in range(1, agents)]
            self.contexts = [self.start(name, hit=SIZE - 10 if turn else 0) for name in names]
            for context in self.contexts:
                self.gate.leave(context, self.now, SIZE)
            self.now += PAUSE
        self.now -= PAUSE

    def arrive(self, name, size=SIZE, priority=0):
        tokens = array("q", [-1]) * self._shared + array("q", [name]) * (size - self._shared)
        request = record(tokens, size, priority=priority, parts_at=size - 16)
        self.requests[self.gate.arrive(request, self.now)] = request
        return request.context

    def start(self, name, hit=0):
        context = self.arrive(name)
        self.gate.start(self.requests[context], hit, self.now)
        self.now += (SIZE - hit) / 1000
        self.gate.prefilled(context, self.now)
        return context

    def held(self, *contexts, hit=0):
        self.gate.begin_pass()
        self.gate.saw_whole_queue(self.now)
        return [self.gate.holds(context, hit, self.now) for context in contexts]


def test_a_cold_request_is_held_only_if_it_would_displace_paused_contexts():
    for room, expected in [(4.9, True), (5.3, False)]:
        load = Load(room=room)
        assert load.held(load.arrive(9)) == [expected]


def test_state_slots_of_their_own_can_be_what_is_lacking():
    for states, expected in [(4, True), (5, False)]:
        load = Load(capacity=Capacity(100 * SIZE, states=states))
        assert load.held(load.arrive(9)) == [expected]


def test_a_shared_prefix_takes_room_once():
    load = Load(shared=SIZE // 2, room=3.5)
    assert load.held(load.arrive(9)) == [False]


def test_a_second_tier_is_counted_on_until_it_loses_a_paused_context():
    load = Load(capacity=Capacity(int(6.3 * SIZE), doubtful=2 * SIZE))
    assert load.held(load.arrive(9)) == [False]
    load.gate.leave(load.start(1), load.now, SIZE)
    load.gate.leave(load.start(2, hit=SIZE), load.now, SIZE)
    load.gate.leave(load.start(3, hit=SIZE), load.now, SIZE)
    assert load.held(load.arrive(9)) == [True]


def test_no_room_is_kept_for_traffic_that_never_returns():
    load = Load(returns=False)
    assert load.held(load.arrive(9)) == [False]


def test_a_lease_ends_once_the_pause_is_far_longer_than_usual():
    load = Load()
    cold = load.arrive(9)
    assert load.held(cold) == [True]
    load.now += 3 * PAUSE
    assert load.held(cold) == [False]


def test_a_lease_does_not_end_while_its_request_may_be_waiting_unseen():
    load = Load()
    cold = load.arrive(9)
    load.gate.begin_pass()
    assert load.gate.holds(cold, 0, load.now + 3 * PAUSE)


def test_a_returned_context_keeps_its_room_until_it_starts():
    load = Load()
    for name in (1, 2, 3):
        load.arrive(name)
    load.now += 3 * PAUSE
    assert load.held(load.arrive(9)) == [True]


def test_resident_and_tiny_requests_pass_a_held_one_but_cold_ones_keep_their_order():
    load = Load()
    cold, smaller, tiny = load.arrive(9), load.arrive(8, SIZE // 2), load.arrive(7, 100)
    assert load.held(smaller) == [False]
    assert load.held(cold, smaller, tiny) == [True, True, False]
    assert not load.gate.holds(load.arrive(1), SIZE - 10, load.now)


def test_nobody_is_held_past_the_bound():
    load = Load()
    for name in (1, 2, 3):
        load.arrive(name)
    cold = load.arrive(9)
    load.now += BOUND / 2
    assert load.held(cold) == [True]
    load.now += BOUND / 2
    assert load.held(cold) == [False]


def test_requests_held_at_once_start_early_enough_for_the_last_to_meet_the_bound():
    def first_is_held(count):
        load = Load()
        cold = [load.arrive(10 + name) for name in range(count)]
        assert all(load.held(*cold))
        return load.held(*cold)[0]

    assert first_is_held(25)
    assert not first_is_held(35)  # Each takes 10 s.


def test_a_server_with_nothing_running_holds_no_one():
    load = Load(room=3.9)
    cold = load.arrive(9)
    assert load.held(cold) == [True]
    load.gate.leave(load.long, load.now)
    assert load.held(cold) == [False]


def test_a_request_is_not_held_for_less_urgent_contexts():
    load = Load()
    assert load.held(load.arrive(9, priority=1), load.arrive(8, priority=0)) == [False, True]


def test_a_flush_frees_the_room_and_keeps_what_was_learned():
    load = Load()
    load.gate.flush()
    assert load.held(load.arrive(9)) == [False]
    for name in (11, 12, 13):
        load.gate.leave(load.start(name, hit=SIZE - 10), load.now, SIZE)
    assert load.held(load.arrive(8)) == [True]


@pytest.mark.parametrize("name", POLICIES)
def test_a_context_whose_room_is_kept_is_evicted_last(name):
    load, policy = Load(), POLICIES[name](1000, History())
    policy.protects, policy.rations = load.gate.protects, load.gate.is_holding
    for key, owner, depth in [(1, load.contexts[0], 100), (2, None, SIZE)]:
        request = record(array("q", [key]) * depth, depth, context=owner)
        policy.add(key, request, depth, Place.REPLY, None)
    assert policy.cheapest(lambda checkpoint: True)[1].key == 1
    assert load.held(load.arrive(9)) == [True]
    assert policy.cheapest(lambda checkpoint: True)[1].key == 2
    assert policy.cheapest(lambda checkpoint: checkpoint.key == 1)[1].key == 1


@pytest.mark.parametrize("name", POLICIES)
def test_room_that_is_promised_to_a_held_request_goes_before_any_kept_checkpoint(name):
    load, policy = Load(), POLICIES[name](1000, History())
    policy.protects, policy.rations = load.gate.protects, load.gate.is_holding
    kept = record(array("q", [1]) * SIZE, SIZE, context=load.contexts[0])
    policy.add(1, record(kept.tokens, 10), 10, Place.CHUNK, None)
    policy.add(2, kept, SIZE, Place.REPLY, 1)
    policy.add(3, record(array("q", [3]) * SIZE, SIZE), SIZE, Place.REPLY, None)
    assert policy.cheapest(lambda checkpoint: True)[1].key == 1
    assert load.held(load.arrive(9)) == [True]
    assert policy.cheapest(lambda checkpoint: True)[1].key == 3
    policy.remove(2)  # An earlier turn's checkpoint now stands for the context.
    assert policy.cheapest(lambda checkpoint: True)[1].key == 3


@pytest.mark.parametrize("name", POLICIES)
def test_a_pool_of_slots_gives_up_a_superseded_checkpoint_before_a_promised_newest_one(name):
    load, policy = Load(), POLICIES[name](1000, History())
    policy.protects, policy.rations = load.gate.protects, load.gate.is_holding
    policy.ranks_kv_apart = True
    kept = record(array("q", [1]) * SIZE, SIZE, context=load.contexts[0])
    policy.add(1, record(kept.tokens, 10), 10, Place.CHUNK, None)
    policy.add(2, kept, SIZE, Place.REPLY, 1)
    policy.add(3, record(array("q", [3]) * SIZE, SIZE), SIZE, Place.REPLY, None)
    assert load.held(load.arrive(9)) == [True]
    assert policy.cheapest(lambda checkpoint: True)[1].key == 1
    assert policy.cheapest(lambda checkpoint: True, leaves_only=True)[1].key == 3
    for key in (1, 2, 3):
        policy.move(key, on_host=True)
    assert policy.cheapest_on_host(lambda checkpoint: True)[1].key == 1


def test_a_lease_covers_the_pauses_that_are_worth_waiting_for():
    pauses, rng = Pauses(), random.Random(0)
    for _ in range(500):
        pauses.record(rng.choice([rng.uniform(4, 5), rng.uniform(90, 100)]), returned=True)
    pauses.fit([])
    assert pauses.lease(worth=5) == 0
    assert 5 <= pauses.lease(worth=30) < 7
    assert 100 <= pauses.lease(worth=300) < 140
    pauses.fit([1000.0] * 5000)
    assert pauses.lease(worth=30) == 0


def test_the_lease_follows_a_change_of_load():
    pauses = Pauses()
    for seconds in [8.0] * 1000 + [1.0] * 3000:
        pauses.record(seconds, returned=True)
    pauses.fit([])
    short = pauses.lease(worth=3)
    for _ in range(3000):
        pauses.record(8.0, returned=True)
    pauses.fit([])
    assert short > 1 and pauses.lease(worth=3) == 0


def test_a_few_thousand_tokens_are_not_held_beside_large_contexts_though_small_ones_run():
    load = Load()
    for name in range(20, 40):
        load.gate.start(load.requests[load.arrive(name, 100)], 0, load.now)
    assert load.held(load.arrive(9), load.arrive(8, SIZE // 10)) == [True, False]


def test_a_request_waits_in_proportion_to_what_it_would_displace():
    load = Load(room=3.9)
    for name in (1, 2, 3):
        load.arrive(name)
    requests = [load.arrive(10 + part, SIZE * part // 100) for part in (100, 22, 15)]
    assert load.held(*requests) == [True, True, True]
    load.now += BOUND / 4
    assert load.held(*requests) == [True, True, False]


def test_a_retry_keeps_the_place_and_the_bound_of_the_request_that_it_repeats():
    load = Load()
    for name in (1, 2, 3):
        load.arrive(name)
    first = load.arrive(9)
    load.now += 1
    later = load.arrive(8)
    assert load.held(first, later) == [True, True]
    load.gate.leave(first, load.now)
    load.now += BOUND / 2
    retry = load.arrive(9)
    assert load.held(later, retry) == [True, True]
    for waiting in list(load.gate._returned):  # There is room for one now.
        load.gate.leave(waiting, load.now)
    assert load.held(later, retry) == [True, False]
    assert retry.arrived == first.arrived
    load.gate.start(load.requests[retry], 0, load.now)
    assert load.arrive(9).arrived == load.now
