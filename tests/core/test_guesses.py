"""Which guesses at a next turn are computed, what they evict, and what they teach."""

from array import array

import pytest

from sglang_gdn_cache.core import Boundaries, Match, Request
from sglang_gdn_cache.core.prefix import common_length
from tests.core.world import World, text

HEADER = [7, 7, 7]


class Chats(World):
    """Chats whose template drops reasoning, with an engine's part in a guess."""

    def __init__(self, slots=1000, eviction="learned"):
        super().__init__(slots, eviction, guesses=True)
        self.stats = self.core.stats

    def start(self, request):
        """Match a request as the tree would, and return its hit's node."""
        own = [n for n, key in self.keys.items() if key == tuple(request.tokens[: len(key)])]
        shared = [common_length(request.tokens, array("q", key), 0) for key in self.keys.values()]
        request.kv_matched, request.match_limit = max(shared), request.prompt_length - 1
        return max((n for n in own if n in self.held), key=lambda n: len(self.keys[n]), default=0)

    def run_request(self, request, decodes=0):
        node = self.at[request] = self.start(request)
        self.core.admit(request, Match(len(self.keys[node]), self.held.get(node)))
        self.bound[request] = self.take()
        self.prefill(request, request.prompt_length)
        for _ in range(decodes):
            self.decode(request)
        self.finish(request)
        # In SGLang a request ends within its step, whose end may then drop a checkpoint.
        self.core.prefill([])
        self.core.launched(is_decode=False)
        self.core.processed()
        return request

    def turn(self, history, seed, salt=None, reply=5):
        """Answer a question, and return the request with the history as it will be rewritten."""
        prompt = [*history, *text(40, f"question {seed}"), *HEADER]
        shown = Boundaries(last_message=len(history), reply_start=len(prompt) - 3, reply_header=3)
        request = request_of([*prompt, 8], salt, name=str(seed), boundaries=shown)
        request.last_depth += reply
        return self.run_request(request, reply), prompt + text(100, f"answer {seed}")

    def guess(self, answered, tokens, salt=None, most=100, chunks=100):
        """Return the guess's outcome, or None if it has not ended after `chunks` chunks."""
        before, guess, core = self.stats.ahead_guesses.copy(), request_of(tokens, salt), self.core
        self.start(guess)
        assert core.expects_a_guess(answered.name)
        goes_on = core.guess(guess, answered.name)
        while goes_on and (chunks := chunks - 1) >= 0:
            goes_on = self.chunk(guess, most)
        self.latest = guess
        return next(iter(self.stats.ahead_guesses - before), None)

    def chunk(self, guess, most=100):
        node = self.start(guess)
        hit = len(self.keys[node])
        if (end := self.core.end_of_chunk(guess, hit, most)) is None:
            return False
        self.lock(node)
        fits = self.core.make_room_for_guess(guess, hit, lambda: (False, not self.free))
        self.unlock(node)
        if fits:
            self.run_request(request_of(guess.tokens[:end], guess.namespace[1], guess=guess))
        return fits and end < guess.prompt_length

    def holds(self, tokens):
        return tuple(tokens) in map(self.keys.get, self.held)


def request_of(tokens, salt=None, name="", **fields):
    request = Request(name, array("q", tokens), len(tokens), last_depth=len(tokens), **fields)
    request.enter(None, salt)
    return request


@pytest.mark.parametrize("eviction", ["learned", "lru", "greedy-dual"])
def test_a_guess_leaves_one_checkpoint_however_many_chunks_it_takes(eviction):
    chats = Chats(eviction=eviction)
    answered, history = chats.turn([], 0)
    before = chats.depths()
    assert chats.guess(answered, history, most=30) == "computed"
    assert chats.depths() == [*before, len(history)]
    assert chats.turn(history, 1)[0].restored == len(history)
    stats = chats.stats
    assert (stats.ahead_forwards, stats.ahead_tokens, stats.ahead_tokens_saved) == (4, 100, 100)
    assert (stats.requests.total(), stats.rewritten_tokens) == (2, 0)


def test_only_a_rewritten_reply_counts_as_what_a_guess_would_save():
    chats = Chats()
    answered, history = chats.turn([], 0)
    chats.turn(history, 1)
    assert chats.stats.rewritten_tokens == 100
    answered, _ = chats.turn([], 2, reply=60)
    chats.turn([*answered.tokens, *text(50)], 3)
    assert chats.stats.rewritten_tokens == 100


def test_a_guess_ends_when_its_next_turn_comes_and_that_turn_has_what_was_done():
    chats = Chats()
    answered, history = chats.turn([], 0)
    assert chats.guess(answered, history, most=30, chunks=2) is None
    assert chats.turn(history, 1)[0].restored == len(history) - 40
    assert not chats.chunk(chats.latest)
    assert (chats.stats.ahead_guesses, chats.stats.ahead_tokens_saved) == ({"overtaken": 1}, 60)


def test_no_guess_follows_a_reply_that_a_control_request_has_followed_or_another_tenants():
    chats = Chats()
    answered, _ = chats.turn([], 0)
    chats.core.expect_no_guesses()
    assert not chats.core.expects_a_guess(answered.name)
    assert chats.guess(*chats.turn([], 1, "ours"), "theirs") == "cancelled"


def test_a_full_pool_gives_up_the_branch_that_the_guess_outdates_and_not_an_older_one():
    chats = Chats(slots=4)
    older, _ = chats.turn([], 0, reply=40)
    answered, history = chats.turn([], 1, reply=40)
    assert not chats.free
    assert chats.guess(answered, history) == "computed"
    assert chats.holds(older.tokens) and not chats.holds(answered.tokens)


def test_a_guess_evicts_nothing_that_is_worth_more():
    chats = Chats(slots=3)
    answered, history = chats.turn([], 0)
    for seed in 1, 2:
        chats.run_request(request_of(text(3000, seed), saves_reply=False), decodes=1)
    chats.free.clear()
    before = chats.depths()
    assert min(before) > 2000
    assert chats.guess(answered, history[:70]) == "no_room"
    assert chats.depths() == before


def test_guesses_stop_for_chats_that_never_return_whatever_their_salts():
    chats = Chats(slots=12)
    ends = [chats.guess(*chats.turn([], n, str(n)), str(n)) for n in range(60)]
    assert ends == ["computed"] * 32 + ["no_returns"] * 28


def test_guesses_resume_once_chats_return_and_one_offs_then_do_not_stop_them():
    chats = Chats(slots=12)
    for n in range(40):
        chats.guess(*chats.turn([], n, "batch"), "batch")
    history, ends = [], []
    for n in range(100, 106):
        answered, history = chats.turn(history, n, "chat")
        ends.append(chats.guess(answered, history, "chat"))
        assert chats.guess(*chats.turn([], -n, "batch"), "batch") == "no_returns"
    assert ends == ["no_returns"] + ["computed"] * 5


def test_the_query_after_a_tool_loop_releases_the_loops_checkpoint_as_it_does_without_a_guess():
    chats = Chats()
    answered, history = chats.turn([], 0)
    policy = chats.core.policy
    query = min(policy.checkpoints.values(), key=lambda each: each.depth)
    policy.set_priority(query, 1.0, kept=True)
    chats.guess(answered, history)
    assert query.kept
    chats.turn(history, 1)
    assert not query.kept


def test_a_guess_does_not_hide_a_return_from_the_eviction_policy():
    def returns(guesses):
        chats = Chats()
        answered, history = chats.turn([], 0)
        if guesses:
            chats.guess(answered, history, most=30)
        later, _ = chats.turn(history, 1)
        return later.resumed, later.turns_before, later.paused

    assert returns(guesses=True) == returns(guesses=False) == (43, 1, 2)
