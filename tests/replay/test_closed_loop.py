import json
import random
from dataclasses import replace

import pytest

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.fit import fit
from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.results import Agents, Outcome, Sent, Setup
from sglang_gdn_cache.replay.search import searches
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS
from sglang_gdn_cache.replay.simulation import run
from sglang_gdn_cache.replay.simulation.costs import Costs, load_costs
from sglang_gdn_cache.replay.simulation.scripts import AgentxScripts, Scripts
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
    sends = scripts.start()
    while len(sends) < 11:
        sends += scripts.answered(sends[-1][1], sends[-1][0])
    times, turns = zip(*sends, strict=True)
    assert times == tuple(range(0, 22, 2))
    assert scripts.runs(turns[2]) == [(0, 3000), (1, 1000)]
    assert scripts.runs(turns[10]) == [(0, 3000), (9, 1000)]


def test_agentx_warms_up_without_pauses_and_then_all_agents_go_on_together():
    trace = chats(count=3, turns=40)
    scripts = AgentxScripts(trace, Agents(3, agentx=True, warm_up_requests=4), Timing(0, 0))
    queue, warm_ups = scripts.start(), []
    entries = [turn.position // 3 for _, turn in queue]
    while queue[0][1].is_warm_up:
        warm_ups.append(queue.pop(0))
        queue += scripts.answered(warm_ups[-1][1], warm_ups[-1][0])
    assert all(9 <= entry < 30 for entry in entries) and len(set(entries)) > 1
    assert len(warm_ups) == 3 * 5 and max(seconds for seconds, _ in warm_ups) < 1
    assert sorted(turn.position // 3 for _, turn in queue) == sorted(entry + 5 for entry in entries)
    assert [seconds for seconds, _ in queue] == pytest.approx([warm_ups[-1][0]] * 3)


def test_agentx_measures_only_after_its_warm_up_and_skips_the_servers_idle_time():
    agents = Agents(1, max_pause=300, seconds=200, agentx=True)
    outcome = replay("gdn", 10**6, chats(1, 400, gap=100), agents=agents)
    assert {sent.output_len for sent in outcome.served} == {REPLY}
    assert len(outcome.finished) == pytest.approx(200 / (10 + 4), abs=1)


def test_agentx_scores_count_a_wait_only_end_to_end():
    sent = [Sent(n, n, 990, 0, 0, 4, 4, 0, output_len=11, finished=5) for n in range(4)]
    unfinished = Sent(4, 4, 990, 0, 0, 4, 4, 0, output_len=11)
    assert Outcome.of([*sent, unfinished], 0, 10, 0).agentx_scores(gpus=2) == pytest.approx(
        {"tokens_per_second_per_gpu": 200.2, "interactivity": 10, "e2e_interactivity": 2.2}
    )


def test_speculation_shortens_replies_and_takes_room(monkeypatch):
    built, build = [], run._build_cache
    monkeypatch.setattr(run, "_build_cache", lambda *a: built.append(a[0]) or build(*a))
    trace, agents = [Request(0, 2000, 51)], Agents(1, seconds=400)
    replay("stock", 10**5, trace, agents=agents)
    outcome = replay("stock", 10**5, trace, agents=agents, drafts=4, accepted=2)
    assert outcome.throughput == pytest.approx(2000 / (1 + 1 + 1), rel=0.011)
    plain, speculating = (pools.allocator.state_slots.size for pools in built)
    assert speculating == pytest.approx(plain / (1 + 4 / 5), abs=3)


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
    ours = replay("gdn_unified", 55_000)
    monkeypatch.setenv("SGLANG_GDN_CACHE_MAX_HOLD_SECONDS", "0")
    assert ours.throughput > 1.5 * replay("gdn_unified", 55_000).throughput


def test_with_memory_to_spare_the_gate_changes_nothing(monkeypatch):
    agents = Agents(6, seconds=60)
    gated = replay("gdn", 70_000, agents=agents)
    monkeypatch.setenv("SGLANG_GDN_CACHE_MAX_HOLD_SECONDS", "0")
    assert replay("gdn", 70_000, agents=agents) == gated


@pytest.mark.parametrize("name", ["stock", "gdn_unified"])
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
    return Outcome([Sent(0, 0, tokens, tokens, 0, 0, wait, 0)], [], 1, 0, 0, 0)


def stocks_best(merit, name="stock_capped", tune=False, **changes):
    """The setting that the search finds, and those that it would replay."""
    setup, tried = replace(SETUP, agents=Agents(48), **changes), []

    def outcome_of(trial):
        if refused := run.refusal(trial.setup, trial.contestant):
            return ReplayError(refused)
        tried.append(trial.contestant.arguments)
        return outcome_with(round(1000 * merit(trial.contestant.arguments)))

    start = searches.Trial(setup, 150_000, CONTESTANTS[name])
    found = finish(searches.search_for(name, chats(), start, tune), outcome_of)
    return found.contestant.arguments, tried


@pytest.mark.parametrize(("cap", "ratio"), [(5, 0.06), (8, 0.25), (18, 1.5)])
def test_the_search_climbs_to_the_best_cap_and_ratio(cap, ratio):
    def merit(arguments):
        off = [arguments.get("max_running_requests", 48) / cap]
        off.append(arguments.get("mamba_full_memory_ratio", 100) / ratio)
        return 100 * min(off[0], 1 / off[0]) * min(off[1], 1 / off[1])

    found, _ = stocks_best(merit)
    assert (found["max_running_requests"], found["mamba_full_memory_ratio"]) == (cap, ratio)


def test_stocks_best_is_a_launch_that_sglang_accepts():
    def merit(arguments):
        return (
            1 + ("enable_unified_memory" in arguments) + ("disable_overlap_schedule" in arguments)
        )

    assert merit(stocks_best(merit, tune=True)[0]) == 3
    assert merit(stocks_best(merit, tune=True, page_size=64, drafts=4, host_memory=10**6)[0]) == 1


@pytest.mark.parametrize("most", [1, 7, 20, 300])
@pytest.mark.parametrize("noise", [(), range(14, 17), range(200, 260)])
def test_the_search_finds_how_many_agents_fit_though_a_smaller_number_fails(most, noise):
    def search(setup):
        return searches.best_of(setup, 150_000, [CONTESTANTS["gdn"]])

    def outcome_of(trial):
        count = trial.setup.agents.count
        return outcome_with(1, wait=count / most + (count in noise))

    found = finish(searches.most_agents(chats(), SETUP, 150_000, 1000, search), outcome_of)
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
