"""The gate within SGLang's scheduler, on a clock that the steps drive."""

import logging
import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest
from sglang.srt.observability import req_time_stats

from tests.races.rig import open_rig, slots, text

SIZE, BOUND = 600, 50


@contextmanager
def agents(options=None, tokens=2700, **flags):
    """One request runs on, and three agents pause. A step takes a second."""
    options = {"max_hold_seconds": BOUND} | (options or {})
    with open_rig(options, max_total_tokens=tokens, **flags) as rig:
        rig.paused = 0.0
        rig.scheduler._poll_timeout_aborts = list  # It reads the real clock.
        clock = rig.cache.clock.source = lambda: 1 + rig.scheduler.forward_ct + rig.paused
        with mock.patch.object(req_time_stats, "time", mock.Mock(wraps=time, perf_counter=clock)):
            rig.long = rig.submit(text(SIZE, 9), new_tokens=150, priority=0)
            rig.prompts = [text(SIZE, seed) for seed in range(3)]
            for _ in range(6):
                take_turns(rig)
            yield rig
            rig.abort(rig.long)
            rig.drain()


def take_turns(rig):
    reqs = [rig.submit(prompt, priority=0) for prompt in rig.prompts]
    rig.step()
    rig.paused += 20 * (len(rig.reqs) == 4)  # The cold prefills are slow.
    rig.run_until(lambda: all(req.finished() for req in reqs))
    return reqs


def cold(rig, seed=5, priority=0):
    return rig.submit(text(SIZE, seed), priority=priority)


def test_a_cold_request_waits_out_the_bound_while_residents_hit_and_is_then_answered():
    with agents() as rig:
        req, start, hits = cold(rig), rig.scheduler.forward_ct, []
        while not req.finished():
            hits.append(min(turn.cached_tokens for turn in take_turns(rig)))
        stats = rig.core.stats
        assert BOUND / 2 < stats.held_back_seconds <= BOUND + 10
        assert rig.scheduler.forward_ct - start <= BOUND + 10
        assert stats.held_back_now == 0
        assert min(hits[:-2]) >= SIZE - 64


@pytest.mark.parametrize(
    "setting",
    [{"tokens": 4000}, {"options": {"max_hold_seconds": 0}}, {"max_queued_requests": 1}],
    ids=["memory to spare", "switched off", "a queue near its limit"],
)
def test_nobody_is_held_with(setting):
    with agents(**setting) as rig:
        req = cold(rig)
        rig.step(5)
        assert req.finished()
        assert rig.core.stats.held_back == 0


def test_the_same_request_is_held_without_those():
    with agents() as rig:
        cold(rig)
        rig.step()
        assert rig.core.stats.held_back == 1


def test_a_short_first_question_is_passed_by_no_later_request():
    with agents() as rig:
        cold(rig)
        question = rig.submit(text(421, 6))
        take_turns(rig)
        assert question.finished() and "held_seconds" not in question.gdn.report_json()


def test_the_report_the_log_and_the_counts_say_who_was_held_and_for_how_long(caplog):
    with agents() as rig, caplog.at_level(logging.INFO, "sglang_gdn_cache"):
        req, stats, longest = cold(rig), rig.core.stats, 0
        while not req.finished():
            take_turns(rig)
            longest = max(longest, stats.longest_hold)
        seconds = req.gdn.report_json()["held_seconds"]
        assert BOUND / 4 < longest <= seconds <= stats.held_back_seconds
        assert stats.held_back_tokens == stats.held_back * SIZE
        assert f"held request '{req.rid}' for {seconds:.1f} s, until it started" in caplog.text


def test_a_retry_is_answered_within_the_bound_of_its_first_attempt():
    with agents() as rig:
        req, start = cold(rig), rig.scheduler.forward_ct
        while not req.finished() and rig.scheduler.forward_ct < start + 2 * BOUND:
            take_turns(rig)
            if not req.output_ids and not req.kv.holds_kv:
                rig.abort(req)
                req = cold(rig)
        assert BOUND / 2 < rig.scheduler.forward_ct - start <= BOUND + 10


def test_a_hold_ends_well_before_sglangs_queue_timeout():
    with mock.patch.dict(os.environ, SGLANG_REQ_WAITING_TIMEOUT="30"), agents() as rig:
        req = cold(rig)
        while not req.finished():
            take_turns(rig)
        assert 5 < rig.core.stats.held_back_seconds <= 20


def test_a_held_request_starts_once_nothing_runs():
    with agents(tokens=2650) as rig:
        req = cold(rig)
        take_turns(rig)
        assert rig.core.stats.held_back_now == 1
        rig.abort(rig.long)
        rig.step(6)
        assert req.finished()


def test_a_held_request_that_is_aborted_is_no_longer_counted():
    with agents() as rig:
        req = cold(rig)
        take_turns(rig)
        assert rig.core.stats.held_back_now == 1
        rig.abort(req)
        rig.step()
        assert (rig.core.stats.held_back_now, rig.core.gate.held) == (0, {})


def test_a_returned_request_that_is_aborted_in_the_queue_keeps_no_room():
    with agents() as rig, mock.patch.object(type(rig.core.admission), "wait", return_value=True):
        req = rig.submit(rig.prompts[0])
        rig.step(2)
        assert rig.core.gate._returned and not req.output_ids
        rig.abort(req)
        rig.step()
        assert not rig.core.gate._returned


def test_a_request_that_sglang_skips_does_not_keep_the_others_held():
    with agents() as rig:
        first, second = cold(rig), cold(rig, seed=6)
        take_turns(rig)
        begin_pass = rig.core.begin_pass
        rig.core.begin_pass = lambda waiting: begin_pass(waiting + 1)
        rig.step(BOUND // 2)
        assert first.finished() and second.finished()


def test_a_more_urgent_request_is_not_held_and_a_less_urgent_one_does_not_pass():
    with agents(enable_priority_scheduling=True) as rig:
        held, low = cold(rig), rig.submit(text(9, 6), priority=-1)
        take_turns(rig)
        assert not held.output_ids and not low.output_ids
        urgent = cold(rig, seed=7, priority=1)
        rig.step(3)
        assert urgent.finished()


def test_a_held_request_starts_from_its_true_match():
    with agents() as rig:
        req = rig.submit(rig.prompts[0] + text(700, 5))
        take_turns(rig)
        assert req.gdn.match_skipped
        rig.abort(rig.long)
        rig.run_until(req.finished)
        assert req.cached_tokens >= SIZE - 64


def test_ten_growing_chats_on_sixteen_slots_all_hit_from_the_first_round():
    with open_rig(max_total_tokens=32768, checked=False, **slots(16)) as rig:
        prompts = [text(300, seed) for seed in range(10)]
        for turn in range(5):
            for chat, prompt in enumerate(prompts):
                req = rig.ask(prompt, new_tokens=8)
                assert not turn or req.cached_tokens >= len(prompt) - 200 - 8 - 80, (turn, chat)
                prompts[chat] = [*prompt, *req.output_ids, *text(200, 10 * turn + chat + 10)]


def test_a_flush_keeps_what_the_policy_has_learned():
    with open_rig() as rig:
        first = rig.ask(text(300), new_tokens=4)
        assert rig.flush()
        second = rig.ask(rig.next_turn(first))
        assert (second.cached_tokens, second.gdn.turns_before) == (0, 1)
