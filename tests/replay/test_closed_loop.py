import json
import random
from dataclasses import replace
from itertools import islice

import pytest

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.fit import fit
from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.results import Agents, Outcome, Sent, Setup
from sglang_gdn_cache.replay.search import searches
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS
from sglang_gdn_cache.replay.simulation import run
from sglang_gdn_cache.replay.simulation.costs import Costs, load_costs
from sglang_gdn_cache.replay.simulation.scripts import Scripts
from sglang_gdn_cache.replay.traces.conversations import conversations_of, implausible_times
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import Request

SIZE, REPLY = 4000, 100
COSTS = Costs(prefill_token=5e-4, prefill_pair=0, decode_step=0.04)
SETUP = Setup(Geometry(150, 1), Timing(0, 0), 4096, agents=Agents(12, seconds=150), costs=COSTS)


def chats(count=12, turns=60, gap=5.0, system=0):
    trace = []
    for turn in range(turns):
        for chat in range(count):
            length = SIZE + turn * (REPLY + 10)
            source, shared = (len(trace) - count, length - 10) if turn else (0, system * bool(chat))
            trace.append(Request(turn * gap + chat / 100, length, REPLY, source, shared))
    return trace


def replay(name, memory, trace=None, **changes):
    return run.replay(trace or chats(), replace(SETUP, **changes), memory, CONTESTANTS[name])


def test_a_shared_system_prompt_does_not_join_conversations():
    found = conversations_of(chats(count=4, turns=3, system=3000))
    assert found == [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11]]


def test_agents_in_one_conversation_share_only_what_it_took_from_another():
    scripts = Scripts(chats(4, 2, system=3000), Agents(1, max_pause=2), Timing(0, 0))
    turns = list(islice(scripts.turns[0], 11))
    assert {turn.pause for turn in turns} == {2}
    assert scripts.runs(turns[2]) == [(0, 3000), (1, 1000)]
    assert scripts.runs(turns[10]) == [(0, 3000), (9, 1000)]


@pytest.mark.parametrize(("factor", "advice"), [(1, None), (1e-3, "unit s"), (1e3, "us or ns")])
def test_times_in_another_unit_are_noticed(factor, advice):
    cause = implausible_times([replace(r, seconds=r.seconds * factor) for r in chats()])
    assert cause is None if advice is None else advice in cause


def test_one_agents_rate_is_what_the_costs_add_up_to():
    trace = [Request(0, 2000, 51)]
    outcome = replay("stock", 10**6, trace, agents=Agents(1, seconds=400))
    # A second of prefill, 50 decode steps and the pause of a trace with no second turns.
    assert outcome.throughput == pytest.approx(2000 / (1 + 2 + 1), rel=0.011)
    assert set(outcome.ttft_ms().values()) == {1000}


def test_a_request_that_still_waits_counts_with_its_wait_so_far():
    sent = [Sent(0, 0, 10, 0, 1, 2, 3, 0), Sent(1, 1, 10, 0, 5, 11, 12, 0), Sent(2, 2, 10, 0, 2)]
    outcome = Outcome.of(sent, 10, 20, 0)
    assert (outcome.throughput, outcome.ttft_ms()["max"]) == (1, 18_000)
    assert (outcome.mean_queue, outcome.longest_queue) == (1.1, 2)


def test_holding_back_raises_the_throughput_in_overload(monkeypatch):
    monkeypatch.setenv("SGLANG_GDN_CACHE_MAX_HOLD_SECONDS", "100")
    ours = replay("gdn", 55_000)
    monkeypatch.setenv("SGLANG_GDN_CACHE_MAX_HOLD_SECONDS", "0")
    assert ours.throughput > 1.5 * replay("gdn", 55_000).throughput


def test_with_memory_to_spare_the_gate_changes_nothing(monkeypatch):
    agents = Agents(6, seconds=60)
    gated = replay("gdn", 70_000, agents=agents)
    monkeypatch.setenv("SGLANG_GDN_CACHE_MAX_HOLD_SECONDS", "0")
    assert replay("gdn", 70_000, agents=agents) == gated


@pytest.mark.parametrize("name", ["stock", "gdn"])
def test_a_host_tier_serves_what_the_device_lost_and_its_bytes_are_counted(name):
    trace = [Request(0, 20_000, 1), Request(9, 30_000, 1), Request(20, 20_010, 1, 0, 20_000)]
    memory = 80_000 if name == "stock" else 33_000
    without, tiered = (replay(name, memory, trace, agents=None, host_memory=h) for h in (0, 10**6))
    assert without.cached[2] < 15_000 < 19_900 < tiered.cached[2]
    assert tiered.reusable_lost == 20_000 - tiered.cached[2]
    assert without.moved_bytes == 0 and 20_000 < tiered.moved_bytes < 80_000


@pytest.mark.parametrize("name", ["stock", "stock_tuned", "gdn"])
def test_pages_round_a_hit_down_and_are_all_given_back(name, monkeypatch):
    built, build = [], run._build_cache
    monkeypatch.setattr(run, "_build_cache", lambda *a: built.append(build(*a)) or built[-1])
    outcome = replay(name, 60_000, chats(6, 4), agents=None, page_size=64)
    assert outcome.total and not any(cached % 64 for cached in outcome.cached)
    assert built[0].token_to_kv_pool_allocator.used == built[0].full_evictable_size()


def finish(search, outcome_of):
    try:
        trials = next(search)
        while True:
            trials = search.send([outcome_of(trial) for trial in trials])
    except StopIteration as end:
        return end.value.trial


def outcome_with(tokens, wait=1.0):
    return Outcome([Sent(0, 0, tokens, 0, 0, 0, wait, 0)], [], 1, 0, 0, 0)


@pytest.mark.parametrize("peak", [5, 8, 15])
def test_the_search_climbs_to_the_best_cap(peak):
    def outcome_of(trial):
        cap = trial.contestant.arguments.get("max_running_requests", 1000)
        return outcome_with(round(1000 * min(cap / peak, peak / cap)))

    setup, memory = replace(SETUP, agents=Agents(48)), 150_000
    tuning = searches.best_of(setup, memory, [CONTESTANTS["stock_tuned"]])
    found = finish(searches.best_cap(chats(), setup, memory, tuning), outcome_of)
    assert found.contestant.arguments["max_running_requests"] == peak


@pytest.mark.parametrize("most", [1, 7, 20, 300])
def test_the_search_finds_how_many_agents_fit(most):
    def search(setup):
        return searches.best_of(setup, 150_000, [CONTESTANTS["gdn"]])

    found = finish(
        searches.most_agents(chats(), SETUP, 150_000, 1000, search),
        lambda trial: outcome_with(1, wait=trial.setup.agents.count / most),
    )
    assert most / 1.1 <= found.setup.agents.count <= most


def test_a_fit_finds_the_costs_of_a_noisy_server():
    true, rng = Costs(0.02, 3e-5, 2e-10, 0.01, 5e-4, 2e-8), random.Random(0)

    class Probe:
        def seconds(self, prompts, new_tokens):
            length = len(prompts[0])
            seconds = (new_tokens - 1) * true.decode(len(prompts), len(prompts) * length)
            if new_tokens == 1:
                seconds = true.prefill([(0, length)], -(-length // 8192))
            return seconds * rng.uniform(0.99, 1.01)

    found = fit(Probe(), 32768, 8, 8192)
    assert found.prefill([(0, 30_000)], 4) == pytest.approx(true.prefill([(0, 30_000)], 4), 0.03)
    assert found.decode(6, 90_000) == pytest.approx(true.decode(6, 90_000), 0.03)


def test_costs_are_read_as_they_were_written(tmp_path):
    (path := tmp_path / "costs.json").write_text(json.dumps(COSTS.to_json()), "utf-16")
    assert load_costs(path) == COSTS
    path.write_text('{"format": "1", "decode_step": "0.02"}')
    assert load_costs(path) == Costs(decode_step=0.02)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ('{"format": 1,}', "not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ('{"format": 1, "decode_step": NaN}', "decode_step must be"),
        ('{"format": 2}', '"format": 1'),
        ('{"format": 1, "decode": 1}', "not one of"),
        ('{"format": 1, "decode_step": -1}', "decode_step must be"),
    ],
)
def test_a_bad_file_of_costs_is_refused_with_its_cause(text, cause, tmp_path):
    (path := tmp_path / "costs.json").write_text(text)
    with pytest.raises(ReplayError, match=cause):
        load_costs(path)
