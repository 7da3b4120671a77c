"""No checkpoint outlives its weights: the rig's forward fails on any state or KV of other ones."""

from contextlib import nullcontext
from unittest import mock

import pytest
from sglang.srt.platforms import current_platform

from tests.engine.tiered import UNIFIED, open_tiers
from tests.races.rig import open_rig, text

DEVICE = {"enable_hierarchical_cache": False}
IN_SESSION = ("tensor", "distributed", "plugin_weight_update", "end_weight_update")
SAVES = {"mamba_track_interval": 16, "chunked_prefill_size": 256}


def restored(tiers, prompt, **fields):
    return tiers.ask(prompt, **fields)["restored"]


@pytest.mark.parametrize("route", ["disk", "ipc", "check_weights", *IN_SESSION])
def test_every_route_ends_the_checkpoints_even_if_it_fails(route):
    transports = {"test": lambda **_: [("weight", None)]}
    handlers = mock.patch.object(current_platform, "get_weight_update_handlers", lambda: transports)
    with open_tiers(**DEVICE) as tiers, handlers, mock.patch("torch.distributed.all_gather_object"):
        for weight, succeeds in (2.0, True), (3.0, False):
            if route in IN_SESSION:
                tiers.update(weight, "begin_weight_update")
            tiers.ask(text(300))
            assert restored(tiers, text(300))
            if route == "end_weight_update":
                tiers.model.weight.fill_(weight)  # As over RDMA.
            tiers.update(weight, route, succeeds, action="reset_tensors", handler="test")
            assert tiers.model.weight[0, 0] == weight
            assert not restored(tiers, text(300))


def test_a_call_that_writes_no_weight_keeps_the_checkpoints():
    with open_tiers(**DEVICE) as tiers:
        tiers.ask(text(300))
        assert not tiers.update(2.0, "tensor").success  # No session is open.
        tiers.update(1.0, "check_weights", action="checksum")
        assert restored(tiers, text(300))


@pytest.mark.parametrize("flags", [DEVICE, {}, UNIFIED], ids=["device", "host", "unified"])
@pytest.mark.parametrize("pause", ["retract", "in_place", None])
def test_an_update_at_any_step_leaves_only_the_new_weights_checkpoints(flags, pause):
    prompt = text(600)
    whole = prompt + [1] * 20
    with open_tiers(**flags, **SAVES) as tiers:
        for steps in 1, 2, 3, 4, 14:
            tiers.flood(4, seed=steps * 10)
            tiers.submit(prompt, 20)
            for _ in range(steps):
                tiers.step()
            tiers.submit(text(500, seed=steps * 10))  # It waits, with a checkpoint to hit.
            with tiers.paused(pause) if pause else nullcontext():
                tiers.update(steps + 1.0)
            tiers.submit(prompt + [2] * 9, 3)  # It starts while the old KV is still in the tree.
            tiers.drain()
            assert restored(tiers, whole) >= 584
            tiers.update(-steps)


@pytest.mark.parametrize("flags", [DEVICE, {}], ids=["device", "host"])
def test_an_update_frees_the_old_checkpoints_and_a_request_that_spans_it_saves_none(flags):
    with open_tiers(**flags, **SAVES) as tiers:
        tiers.flood(5)
        req = tiers.submit(text(10), 60)
        while not tiers.core.saves.standbys:
            tiers.step()
        tiers.update(2.0)
        left = set(tiers.core.catalog.entries)
        assert left <= {req.last_node} and not tiers.core.saves.standbys
        tiers.drain()
        assert set(tiers.core.catalog.entries) == left


def test_a_request_that_is_retracted_after_an_update_starts_afresh_and_saves_again():
    with open_tiers(**DEVICE) as tiers:
        tiers.submit(text(300), 30)
        for _ in range(5):
            tiers.step()
        tiers.update(2.0)
        with tiers.paused("retract"):
            pass
        tiers.drain()
        assert restored(tiers, text(300) + [1] * 35) >= 329


def test_a_client_cannot_name_the_namespace_of_later_weights():
    with open_tiers(**DEVICE) as tiers:
        tiers.submit(text(300), 30, extra_key="gdn-weights-1:")
        for _ in range(5):
            tiers.step()
        tiers.update(2.0)
        assert not restored(tiers, text(300))


@pytest.mark.parametrize("steps", range(1, 6))
def test_cancelling_the_saves_of_running_requests_races_with_nothing(steps):
    with open_rig(options={"chunk_tokens": 64}, chunked_prefill_size=128) as rig:
        rig.ask(text(100))
        rig.submit(text(400), new_tokens=4)
        rig.step(steps)
        rig.scheduler.tp_worker.weight_update_runners = list
        with rig._on_schedule_stream():
            request = mock.Mock(flush_cache=False, weight_version=None)
            rig.scheduler.weight_updater.update_weights_from_disk(request)
        assert rig.ask(text(400)).gdn.report_json()["restored"] == 0
