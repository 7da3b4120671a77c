import random
from array import array

import pytest

from sglang_gdn_cache.core.eviction import POLICIES, reuse
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.placement.exact import Place
from tests.core.world import record

STATE_TOKENS = 1000
every_policy = pytest.mark.parametrize("name", POLICIES)


def visit(token, length):
    return record(array("q", [token]) * length, length)


def save(policy, key, depth, parent=None, below=(), token=None):
    policy.add(key, visit(token or key, depth), depth, Place.REPLY, parent, below)


def victim(policy, **options):
    found = policy.cheapest(lambda checkpoint: True, **options)
    return found and found[1].key


def test_lru_evicts_the_checkpoint_used_longest_ago():
    policy = POLICIES["lru"](STATE_TOKENS, History())
    for key in (1, 2, 3):
        save(policy, key, 500)
    policy.admit(visit(1, 600), hit=1)
    assert victim(policy) == 2


@pytest.mark.parametrize("name", ["greedy-dual", "learned"])
def test_a_checkpoint_that_saves_little_leaves_before_an_older_one_that_saves_much(name):
    policy = POLICIES[name](STATE_TOKENS, History())
    save(policy, 1, 9000)
    save(policy, 2, 100)
    assert victim(policy) == 2


def test_greedy_dual_ages_out_a_checkpoint_that_is_never_used():
    policy = POLICIES["greedy-dual"](STATE_TOKENS, History())
    save(policy, 1, 9000)
    for key in range(2, 8):
        save(policy, key, 500)
        score, checkpoint = policy.cheapest(lambda checkpoint: True)
        policy.evicting(score)
        policy.remove(checkpoint.key)
    assert 1 not in policy.checkpoints


@every_policy
def test_a_shared_prefix_outlasts_its_branches(name):
    policy = POLICIES[name](STATE_TOKENS, History())
    save(policy, 1, 64)
    save(policy, 2, 9000, parent=1)
    save(policy, 3, 9000, parent=1)
    assert policy.cheapest(lambda checkpoint: checkpoint.key == 1) is None
    policy.remove(2)
    assert policy.cheapest(lambda checkpoint: checkpoint.key == 1)


@every_policy
def test_gains_follow_the_nearest_checkpoint_above(name):
    policy = POLICIES[name](STATE_TOKENS, History())
    save(policy, 1, 1000)
    save(policy, 2, 600, below=[1])
    assert policy.checkpoints[1].gain == 400
    assert victim(policy, leaves_only=True) == 1
    policy.remove(2)
    assert policy.checkpoints[1].gain == 1000


def test_a_fork_looks_only_at_the_checkpoints_that_open_like_it():
    policy = POLICIES["lru"](STATE_TOKENS, History())
    for key in range(1, 1000):
        save(policy, key, 500)
    assert policy.maybe_below(visit(7, 300), 256, None) == [7]


def test_a_fork_within_the_first_tokens_looks_at_no_more():
    policy = POLICIES["lru"](STATE_TOKENS, History())
    for key in range(1, 1000):
        save(policy, key, 500)
    assert policy.maybe_below(visit(7, 300), 40, None) == [7]


@every_policy
def test_a_checkpoint_that_is_set_aside_is_not_proposed_until_it_is_reconsidered(name):
    policy = POLICIES[name](STATE_TOKENS, History())
    save(policy, 1, 500)
    save(policy, 2, 500)
    policy.set_aside(policy.checkpoints[1])
    assert victim(policy) == 2
    policy.remove(2)
    assert victim(policy) is None
    policy.reconsider(1)
    assert victim(policy) == 1


@pytest.mark.parametrize("seed", range(5))
def test_no_checkpoint_below_a_new_one_is_overlooked(seed):
    policy, rng, paths = POLICIES["lru"](STATE_TOKENS, History()), random.Random(seed), {}

    def above(path):
        keys = [key for key, other in paths.items() if path[: len(other)] == other != path]
        return max(keys, key=lambda key: len(paths[key]), default=None)

    for key in range(300):
        path = array("q", [t for _ in range(rng.randint(1, 8)) for t in [rng.randint(0, 1)] * 24])
        if path in paths.values():
            continue
        parent, request = above(path), record(path, len(path))
        paths[key] = path
        below = [other for other in paths if above(paths[other]) == key]
        assert set(below) <= set(policy.maybe_below(request, len(path), parent))
        policy.add(key, request, len(path), Place.PROMPT, parent, below)
        if len(paths) > 25:
            policy.remove(gone := rng.choice(list(paths)))
            del paths[gone]


@every_policy
def test_a_checkpoint_that_may_not_leave_is_proposed_again_later(name):
    policy = POLICIES[name](STATE_TOKENS, History())
    save(policy, 1, 500)
    save(policy, 2, 500)
    assert policy.cheapest(lambda checkpoint: checkpoint.key != 1)[1].key == 2
    assert victim(policy) == 1


def hits_with_one_off_prompts(name, seed=0, flush_every=None):
    """Short prompts come back 60 requests later, and the long ones between them never do."""
    policy, rng = POLICIES[name](STATE_TOKENS, History()), random.Random(seed)
    due, hits, evicted = {}, 0, []
    for tick in range(1, 3000):
        if flush_every and not tick % flush_every:
            policy.clear()
        if (key := due.pop(tick, None)) is not None:
            hits += key in policy.checkpoints
            policy.admit(visit(key, 2100), hit=key)
            continue
        length = rng.choice([2000, 8000, 8000])
        request = visit(tick, length)
        policy.admit(request, hit=0)
        policy.add(tick, request, length, Place.REPLY, None)
        if length == 2000:
            due[tick + 60] = tick
        if len(policy.checkpoints) > 22:
            score, checkpoint = policy.cheapest(lambda checkpoint: True)
            policy.evicting(score)
            policy.remove(checkpoint.key)
            evicted.append(checkpoint.key)
    return hits, evicted


def test_the_learned_policy_finds_reuse_that_it_had_always_evicted_too_early():
    assert hits_with_one_off_prompts("lru")[0] == 0
    assert hits_with_one_off_prompts("greedy-dual")[0] < 50
    assert hits_with_one_off_prompts("learned")[0] > 500


def test_what_was_learned_survives_flushes():
    assert hits_with_one_off_prompts("learned", flush_every=150)[0] > 300


def test_a_parent_is_worth_more_once_it_stands_in_for_its_evicted_child():
    def parent_score(had_child):
        policy = POLICIES["learned"](STATE_TOKENS, History())
        save(policy, 1, 5000)
        if had_child:
            save(policy, 2, 5100, parent=1, token=1)
            policy.remove(2)
        return policy.cheapest(lambda checkpoint: True)[0]

    assert parent_score(True) > 1.5 * parent_score(False)


def test_the_log_forgets_its_oldest_claims(monkeypatch):
    monkeypatch.setattr(reuse, "MAX_CLAIMS", 10)
    log = reuse.ReuseLog(History(), lambda claim: None)
    for token in range(11):
        log.claim(visit(token, 300), 300, Place.REPLY)
    forgotten, remembered = visit(0, 400), visit(1, 400)
    log.admit(forgotten)
    log.admit(remembered)
    assert (forgotten.resumed, remembered.resumed) == (0, 300)


def test_the_log_keeps_namespaces_apart():
    log = reuse.ReuseLog(History(), lambda claim: None)
    log.claim(visit(7, 300), 300, Place.REPLY)
    other = visit(7, 400)
    other.enter(None, "salt")
    log.admit(other)
    assert other.resumed == 0


def test_a_checkpoint_that_a_later_turn_supersedes_leaves_first_with_nothing_learned():
    policy = POLICIES["learned"](STATE_TOKENS, History())
    first, second = visit(1, 310), visit(1, 510)
    policy.add(1, first, 256, Place.PROMPT, None)
    policy.add(2, first, 310, Place.REPLY, 1)
    policy.admit(second, hit=2)
    policy.add(3, second, 510, Place.REPLY, 2)
    for _ in range(2):
        policy.remove(victim(policy))
    assert list(policy.checkpoints) == [3]


@every_policy
def test_clearing_leaves_no_checkpoint_to_evict(name):
    policy = POLICIES[name](STATE_TOKENS, History())
    save(policy, 1, 500)
    policy.clear()
    policy.admit(visit(1, 600), hit=0)
    assert (victim(policy), policy.maybe_below(visit(1, 300), 256, None)) == (None, [])


def turn(policy, key, tokens, parent=None, conversation=None):
    request = record(array("q", tokens), len(tokens), conversation=conversation)
    policy.admit(request, parent)
    policy.add(key, request, len(tokens), Place.PROMPT, parent)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_pool_of_kv_gives_up_an_old_conversation_before_a_recent_ones_last_turn(on_host):
    policy = POLICIES["learned"](20_000, History())
    policy.ranks_kv_apart = True
    turn(policy, 1, [1] * 9000)
    for _ in range(40):
        policy.admit(visit(9, 10), None)
    turn(policy, 2, [2] * 9000)
    turn(policy, 3, [2] * 9100, parent=2)
    policy.tend()
    for key in (1, 2, 3):
        policy.move(key, on_host)
    cheapest = policy.cheapest_on_host if on_host else policy.cheapest
    assert cheapest(lambda each: not each.children, leaves_only=True)[1].key == 1
    assert cheapest(lambda each: not each.children)[1].key == 3


@pytest.mark.parametrize(("named", "first_to_leave"), [(True, 2), (False, 1)])
def test_a_prefix_that_a_named_conversation_has_left_goes_first(named, first_to_leave):
    policy = POLICIES["learned"](STATE_TOKENS, History())
    for key, conversation in (1, 7), (2, 8), (3, 8):
        turn(policy, key, [key] * 9000, conversation=conversation if named else None)
    assert victim(policy) == first_to_leave


def test_a_document_that_is_computed_again_keeps_its_record_of_reuse():
    def score(visits):
        policy = POLICIES["learned"](STATE_TOKENS, History())
        turn(policy, 1, [1] * 5000)
        policy.remove(1)
        for question in range(visits):
            policy.admit(record(array("q", [1] * 5000 + [question + 2] * 50)), None)
        request = visit(1 if visits else 2, 5050)
        policy.admit(request, None)
        policy.add(2, request, 4096, Place.CHUNK, None)
        return policy.cheapest(lambda checkpoint: True)[0]

    assert score(visits=3) > 5 * score(visits=0)


def test_a_document_is_worth_the_claims_of_all_its_questions():
    def score(questions):
        policy = POLICIES["learned"](STATE_TOKENS, History())
        turn(policy, 0, [1] * 5000)
        for key in range(1, questions + 1):
            policy.add(key, record(array("q", [1] * 5000 + [key + 1] * 99)), 5080, Place.PROMPT, 0)
            policy.remove(key)
        return policy.cheapest(lambda checkpoint: True)[0]

    assert score(12) > 1.5 * score(6)


def test_a_conversation_that_came_back_quickly_is_expected_to_again():
    """Half of the conversations pause for 3 requests and half for 200, alike in all else."""
    log, rng, due, rates = reuse.ReuseLog(History(), lambda holder: None), random.Random(0), {}, {}
    for tick in range(3000):
        token, length, pause = due.pop(tick, (tick, 100, rng.choice([3, 200])))
        log.admit(request := visit(token, length))
        claim = log.claim(request, length - 1, Place.PROMPT)
        if length == 300:
            rates[pause] = log.rate(claim)
        if length < 500:
            free = next(at for at in range(tick + pause, 9999) if at not in due)
            due[free] = token, length + 100, pause
    assert rates[3] > 5 * rates[200]
