"""SGLang's own data-parallel controller, with no workers behind it."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.managers import data_parallel_controller as dp
from sglang.srt.managers.load_snapshot import LoadSnapshot

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import settings
from testbed.modelless import generate_request
from tests.races.rig import text


@pytest.fixture
def controller(monkeypatch):
    built = object.__new__(dp.DataParallelController)
    built.server_args = SimpleNamespace(load_balance_method="auto", disaggregation_mode="null")
    built.workers = built._active_workers = [0, 1]
    built._draining_slots, built.round_robin_counter = set(), 0
    built.dp_budget, built.loads, built.sent = dp.DPBudget(2), [], []
    built.load_snapshot_reader = SimpleNamespace(read_all=lambda: built.loads)
    monkeypatch.setattr(dp, "sock_send", lambda worker, req: built.sent.append(worker))
    seams.install()
    with mock.patch.dict(os.environ):
        settings.set_enabled(True)
        yield built


def rank_of(controller, length, **fields):
    controller._last_refresh_time = 0
    req = generate_request("r", text(length), {}, **fields)
    controller.round_robin_scheduler(req)
    assert req.routed_dp_rank == fields.get("routed_dp_rank")
    return controller.sent[-1]


def test_turns_go_to_one_rank_until_its_scheduler_reports_an_overload(controller):
    assert [rank_of(controller, length) for length in (100, 200, 300)] == [0, 0, 0]
    controller.loads = [LoadSnapshot(timestamp=1, num_running_reqs=5, num_waiting_reqs=3)]
    assert rank_of(controller, 400) == 1


def test_a_burst_counts_before_any_scheduler_has_reported_it(controller):
    assert {rank_of(controller, 100) for _ in range(10)} == {0, 1}


@pytest.mark.parametrize("field", ["cache_salt", "extra_key", "lora_id"])
def test_tenants_are_apart(controller, field):
    assert [rank_of(controller, 100, **{field: name}) for name in "abba"] == [0, 1, 1, 0]


def test_the_client_may_name_a_rank(controller):
    assert [rank_of(controller, 100, routed_dp_rank=rank) for rank in (0, 1, None)] == [0, 1, 1]
    with pytest.raises(dp.DPRoutingUnavailable):
        rank_of(controller, 100, routed_dp_rank=2)


@pytest.mark.parametrize(
    "given", [{"load_balance_method": "round_robin"}, {"disaggregation_mode": "decode"}, None]
)
def test_the_operators_method_a_decode_server_and_stock_keep_round_robin(controller, given):
    vars(controller.server_args).update(given or {})
    settings.set_enabled(given is not None)
    assert [rank_of(controller, 100) for _ in range(3)] == [0, 1, 0]
