"""Checkpoints go where a conversation's next prompt will part, in SGLang's own scheduler."""

import functools

import pytest

from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.harness.client import Client
from testbed import rewrites
from testbed.rewrites import memory_notes, reminders, render, said, stubbed_results, turns, words
from testbed.scenarios import Setting
from tests.races.rig import open_rig, text

ROOMY = {"max_mamba_cache_size": 256, "max_total_tokens": 1 << 18, "context_length": 1 << 15}
USUAL = Setting()


class RigClient(Client):
    def __init__(self, rig, seed=0):
        super().__init__(None, seed)
        self.rig = rig

    def ask(self, prompt, max_new_tokens=1, **fields):
        req = self.rig.ask(prompt, max_new_tokens, **fields)
        meta = {"cached_tokens": req.cached_tokens}
        return {"meta_info": meta, "output_ids": list(req.output_ids)}


@functools.cache
def chat_markers():
    return Markers.learn(build_tokenizer())


def client_of(rig):
    assert rig.flush()
    rig.cache.requests.markers = chat_markers()
    return RigClient(rig)


@pytest.fixture(scope="module")
def roomy():
    with open_rig(checked=False, **ROOMY) as rig:
        yield rig


@pytest.fixture
def client(roomy):
    return client_of(roomy)


def short(hits):
    return [max(hit.at_least - hit.cached, 0) for hit in hits]


def saved(rig, place, run):
    before = rig.core.stats.saves[place]
    run()
    return rig.core.stats.saves[place] - before


def parallel_calls(client, setting):
    """A step has one to three results in one message, and all but the newest four are stubs."""
    chat = [said("user", words(client, setting, 60))]
    for _ in range(12):
        chat.append(said("assistant", words(client, setting, 20, 50)))
        chat += [said("tool", words(client, setting, 90, 99)) for _ in range(1 + len(chat) % 3)]
        for message in [each for each in chat if each["role"] == "tool"][:-4]:
            message["content"] = "[left out]"
        yield chat


def truncated_results(client, setting):
    """All results but the newest keep only their first 100 tokens."""
    chat = [said("user", words(client, setting, 60))]
    for _ in range(7):
        for message in chat[2::2]:
            message["content"] = message["content"][:100]
        chat += said("assistant", "Look."), said("tool", words(client, setting, 200, 300))
        yield chat


def long_reminders(client, setting):
    """The reminder is far longer than the question, so the nearest boundary is the wrong one."""
    chat, reminder = [], words(client, setting, 600)
    for _ in range(6):
        question = words(client, setting, 40, 200)
        yield [*chat, said("user", f"{question} {reminder}")]
        chat += said("user", question), said("assistant", words(client, setting, 60, 60))


# Each with the number of its turns that come before two rewrites have been seen.
HABITS = {
    "stubs": (stubbed_results, 3),
    "one result kept": (functools.partial(stubbed_results, kept=1), 2),
    "eight results kept": (functools.partial(stubbed_results, steps=14, kept=8), 9),
    "stubs at every third step": (functools.partial(stubbed_results, steps=15, every=3), 7),
    "parallel calls": (parallel_calls, 5),
    "truncated results": (truncated_results, 2),
    "memory notes": (functools.partial(memory_notes, steps=8), 2),
    "reminders": (functools.partial(reminders, steps=8), 2),
    "long reminders": (long_reminders, 2),
}


def lags(client, setting, name):
    """How far each turn past the first two rewrites restores short of all that it shares."""
    chats, learning = HABITS[name]
    hits = turns(client, setting, chats(client, setting))[learning:]
    assert hits
    return short(hits)


@pytest.mark.parametrize("size", [1000, 3300])
@pytest.mark.parametrize("name", HABITS)
def test_a_regular_rewrite_hits_after_it_was_seen_twice(client, name, size):
    assert max(lags(client, Setting(size), name)) <= 16


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "slack"),
    [({"page_size": 64}, 0), ({"cuts": True}, 127), ({"options": {"eviction": "lru"}}, 16)],
    ids=["pages", "cuts", "lru"],
)
def test_so_it_does_in_other_modes(flags, slack):
    with open_rig(checked=False, **ROOMY | flags) as rig:
        setting = Setting(2000, flags.get("page_size", 1))
        names = "stubs", "memory notes", "reminders", "eight results kept"
        found = {name: max(lags(client_of(rig), setting, name)) for name in names}
        assert max(found.values()) <= slack, found


@pytest.mark.heavy
def test_conversations_with_different_habits_all_hit_on_a_full_pool():
    with open_rig(checked=False, **ROOMY | {"max_mamba_cache_size": 40}) as rig:
        client = client_of(rig)
        for seed in range(60):
            rig.ask(text(300, seed))
        kinds = stubbed_results, memory_notes, reminders
        prompts = [list(map(render, chats(client, USUAL, steps=10))) for chats in kinds * 2]
        for turn in range(10):
            for own in prompts:
                found = rig.ask(own[turn], 4).cached_tokens
                assert turn < 3 or rewrites.shared(own[turn - 1], own[turn]) - found <= 16


def test_an_ending_of_varying_length_is_saved_short_of_the_longest_so_far(client):
    chat, prompts = [], []
    for _ in range(20):
        question = words(client, USUAL, 400, 300)
        prompts.append([*chat, said("user", question + words(client, USUAL, 1, 63))])
        chat += said("user", question), said("assistant", words(client, USUAL, 60))
    lost = short(turns(client, USUAL, prompts))[3:]
    assert sum(tokens > 80 for tokens in lost) <= 2


def first_rewrite(client, salt):
    """What a new conversation's second turn loses, and its report."""
    chats = reminders(RigClient(client.rig, seed="new"), USUAL, steps=2)
    (lost,) = short(turns(client, USUAL, chats, cache_salt=salt))
    return lost, client.rig.reqs[-1].gdn.report_json()


def test_a_new_conversation_starts_from_its_own_tenants_habits_alone(client):
    untaught = first_rewrite(client, "alone")
    turns(client, USUAL, reminders(client, USUAL), cache_salt="teacher")
    assert untaught[0] >= 100
    assert first_rewrite(client, "other") == first_rewrite(client, None) == untaught
    assert first_rewrite(client, "teacher")[0] == 0


def test_a_conversation_that_only_appends_soon_drops_its_tenants_habit(client):
    turns(client, USUAL, reminders(client, USUAL))
    chat = []

    def append():
        for _ in range(10):
            chat.extend([said("user", words(client, USUAL, 200))])
            client.ask(render(chat))
            chat.append(said("assistant", "Yes."))

    assert saved(client.rig, Place.LEARNED, append) == 2


def test_guesses_that_no_prompt_confirms_stop_and_one_that_does_brings_them_back(client):
    def begun(question):
        return render([said("user", question)])[:-2] + client.tokens(70)

    def one_offs():
        for _ in range(30):
            client.ask(begun(words(client, USUAL, 100)))

    assert saved(client.rig, Place.PART, one_offs) == 16
    assert saved(client.rig, Place.PART, one_offs) == 0
    found = [
        [client.ask(begun(question)) for _ in range(2)][1]["meta_info"]["cached_tokens"]
        for question in ("a" * 100, "b" * 100)
    ]
    assert found == [0, 119]


def test_prompts_that_never_return_get_no_new_kind_of_save(client):
    system, before = said("system", words(client, USUAL, 400)), client.rig.core.stats.saves.copy()
    for _ in range(20):
        client.ask(render([system, said("user", words(client, USUAL, 100, 500))]))
        client.ask(client.tokens(700))
    new = client.rig.core.stats.saves - before
    assert new == {Place.SYSTEM: 1, Place.PROMPT: 40, Place.REPLY: 40}


def test_forks_that_stay_at_one_depth_are_no_habit(client):
    system, document = client.tokens(300), client.tokens(600)

    def ask(rounds):
        for shared in [system + document, system] * rounds:
            # They share a token more, so that each match outruns its checkpoint.
            client.ask([*shared, 5, *client.tokens(700 + client.tokens(1)[0])])

    client.ask(system + document + client.tokens(200))
    ask(4)
    assert saved(client.rig, Place.LEARNED, lambda: ask(20)) == 0


@pytest.mark.parametrize("size", [1000, 5000])
@pytest.mark.parametrize("scenario", [rewrites.rising_cursor, rewrites.rolled_back_reply])
def test_a_shared_stretch_that_is_computed_again_leaves_rungs(client, scenario, size):
    assert not any(short(scenario(client, Setting(size))))


def test_a_cursor_that_keeps_moving_up_never_loses_much(client):
    document, suffix = client.tokens(6000), client.tokens(100)
    cursors = range(6000, 3900, -90)
    lost = [at - client.rig.ask(document[:at] + suffix).cached_tokens for at in cursors][2:]
    assert max(lost) <= 1024 and sum(lost) / len(lost) < 256


def test_rungs_take_no_checkpoints_slot():
    with open_rig(checked=False, max_mamba_cache_size=12) as rig:
        for seed in range(12):
            rig.ask(text(100, seed))
        client = RigClient(rig)
        assert saved(rig, Place.RUNG, lambda: rewrites.rising_cursor(client, USUAL)) == 0


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("prefill_between", [False, True])
def test_an_aborted_reply_that_is_sent_back_computes_one_token(overlap, prefill_between):
    with open_rig(disable_overlap_schedule=not overlap) as rig:
        req = rig.submit(text(30), 500)
        rig.run_until(lambda: len(req.output_ids) >= 140)
        if prefill_between:
            rig.submit(text(20, 1))
            rig.step()
        rig.abort(req)
        rig.drain()
        prompt = [*req.origin_input_ids, *req.output_ids]
        assert rig.depths()[-1] == len(prompt) - 1
        assert rig.ask(prompt).cached_tokens == len(prompt) - 1


@pytest.mark.parametrize(("tail", "returns"), [(16, False), (200, True)])
def test_the_gate_knows_a_return_by_the_tail_that_the_operator_gave(tail, returns):
    with open_rig({"tail_tokens": tail}, checked=False) as rig:
        rig.ask(text(1000))
        assert rig.ask(text(810) + text(300, 1)).gdn.context.returning is returns


def test_the_gate_knows_a_return_that_rewrites_as_it_has_learned(client):
    turns(client, USUAL, stubbed_results(client, USUAL))
    assert client.rig.reqs[-1].gdn.context.returning
