"""A live server's device calls obey the race checker's rules, and match those of its rig."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.server import Server, has_gpu
from testbed.probes import plugin_env
from tests.races import probe
from tests.races.calls import Copy, Forward, LookUp, Wait
from tests.races.device import Device, WrongState, states_of
from tests.races.rig import open_rig, text
from tests.races.rules import Race, check_order, fences_in

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(has_gpu(), reason="the recorder wraps the CPU's streams"),
]

FLAGS = {
    "page_size": 16,
    "chunked_prefill_size": 256,
    "max_mamba_cache_size": 7,
    "max_running_requests": 4,
}
LONE_PROMPT, LONE_TOKENS = 700, 24


def words(length, seed):
    return [token % 1000 for token in text(length, seed)]


@pytest.fixture(scope="module")
def recording(model, tmp_path_factory):
    return record(model, tmp_path_factory.mktemp("calls"), "--enable-mixed-chunk")


def record(model, folder, *more):
    env = plugin_env(folder, "tests.races.probe:register")
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    # The barrier is on by default only on a GPU.
    env |= {probe.VARIABLE: str(folder / "calls"), "SGLANG_ENABLE_WAR_BARRIER": "1"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    # The server's own warm-up requests share no prefix with anything.
    truth = defaultdict(lambda: states_of(range(64), f"warm-up {len(truth)}"))

    with Server(model, "--enable-gdn-cache", *more, *flags, env=env) as server:

        def ask(rid, prompt, new_tokens, **sampling):
            reply = server.generate(prompt, new_tokens, logprobs=False, sampling=sampling, rid=rid)
            truth[rid] = states_of(prompt + reply["output_ids"], None)
            return reply["output_ids"]

        def converse(client):
            prompt = words(300, seed=0) + words(10 + 37 * client, seed=1 + client)
            for turn in range(3):
                reply = ask(f"{client}-{turn}-length", prompt, 12 + 5 * client)
                reply = ask(f"{client}-{turn}-stop", prompt, 40, stop_token_ids=reply[-1:])
                prompt += reply + words(20, seed=turn)

        server.flush()
        ask("lone", words(LONE_PROMPT, seed=99), LONE_TOKENS, ignore_eos=True)
        with ThreadPoolExecutor(6) as clients:
            list(clients.map(converse, range(6)))
        server.flush()
    return SimpleNamespace(calls=probe.read(folder / "calls"), truth=truth)


def without(calls, waits):
    return [call for call in calls if not (isinstance(call, Wait) and call in waits)]


def run_in_many_orders(calls, truth):
    for seed in range(10):
        Device(truth).run(calls, seed)


def test_the_traffic_restores_snapshots_and_mixes(recording):
    calls = recording.calls
    batches = [call.rows for call in calls if isinstance(call, Forward)]
    restores = [call for call in calls if isinstance(call, Copy) and max(call.sources) >= 0]
    assert len(restores) > 10
    assert {call.stream for call in restores} == {"schedule", "forward"}
    assert any(len(row.snapshots) > 1 for rows in batches for row in rows)
    assert any({row.end - row.start > 1 for row in rows} == {True, False} for rows in batches)
    assert 0 < len(fences_in(calls)) < len(batches)


def test_every_use_of_a_slot_or_a_table_is_ordered(recording):
    assert check_order(recording.calls) > 100


def test_every_forward_starts_from_its_own_state_in_any_order(recording):
    run_in_many_orders(recording.calls, recording.truth)


def test_the_recording_fails_without_its_fences(recording):
    calls = without(recording.calls, fences_in(recording.calls))
    with pytest.raises(Race):
        check_order(calls)
    with pytest.raises(WrongState):
        run_in_many_orders(calls, recording.truth)


def test_the_recording_fails_without_its_last_restore(recording):
    copies = [call for call in recording.calls if isinstance(call, Copy)]
    last = [call for call in copies if call.stream == "schedule"][-1]
    with pytest.raises(WrongState):
        run_in_many_orders([call for call in recording.calls if call is not last], recording.truth)


@pytest.mark.slow
def test_a_pipeline_stage_is_in_order_with_its_fences_and_not_without(tmp_path):
    stage = record(build_model(tmp_path / "model", "qwen3_5_deep"), tmp_path, "--pp-size", 2)
    # A send waits for its forward. With SGLANG_PP_COMM_OVERLAP it does so on a stream of its own.
    launches = {after.event for call, after in pairwise(stage.calls) if isinstance(call, Forward)}
    stage.calls = without(stage.calls, {Wait("schedule", event) for event in launches})
    test_every_use_of_a_slot_or_a_table_is_ordered(stage)
    test_every_forward_starts_from_its_own_state_in_any_order(stage)
    with pytest.raises(Race):
        check_order(without(stage.calls, fences_in(stage.calls)))


def outline(calls, rid):
    """Each call's kind, stream and depths, from the first to the last forward of `rid`."""
    own = [
        i for i, call in enumerate(calls) if isinstance(call, LookUp) and call.rows[0].rid == rid
    ]
    return [
        (
            type(call).__name__,
            getattr(call, "stream", None),
            [(r.start, r.end, [s.depth for s in r.snapshots]) for r in getattr(call, "rows", ())],
        )
        for call in calls[own[0] : own[-1] + 1]
    ]


def test_the_rig_makes_the_same_calls_as_the_server(recording):
    with open_rig(enable_mixed_chunk=True, **FLAGS) as rig:
        req = rig.ask(words(LONE_PROMPT, seed=99), LONE_TOKENS)
    assert outline(rig.calls, req.rid) == outline(recording.calls, "lone")
