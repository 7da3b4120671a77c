"""What ttls, tenants and tool loops do to eviction, on SGLang's real tree."""

import pytest

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.core.eviction import priorities as favours
from tests.races.rig import open_rig, text

POOL = {"max_mamba_cache_size": 16, "max_running_requests": 2, "max_total_tokens": 32768}
VALUES = pytest.mark.parametrize("policy", ["learned", "greedy-dual"])


def ask(rig, prompt, hints=(), ttl=300, **fields):
    req = rig.submit(prompt, hints=hints, **fields)
    if hints:
        req.sampling_params.custom_params["gdn_ttls"] = [ttl] * len(hints)
    rig.drain()
    return req.cached_tokens


@VALUES
@pytest.mark.parametrize("ttl", [300, 3600])
def test_a_longer_ttl_keeps_a_checkpoint_through_other_hints(policy, ttl):
    with open_rig({"eviction": policy}, checked=False, **POOL) as rig:
        ask(rig, text(200) + text(100, 1), [200], ttl, cache_salt="a")
        for n in range(30):
            ask(rig, text(300, 100 + n), [200], cache_salt=f"other {n}")
        assert ask(rig, text(200) + text(100, 2), cache_salt="a") == (200 if ttl > 300 else 0)


@VALUES
@pytest.mark.parametrize("share", [favours._SHARE, 1])
def test_one_tenants_hints_leave_room_for_anothers_checkpoints(policy, share, monkeypatch):
    monkeypatch.setattr(favours, "_SHARE", share)
    with open_rig({"eviction": policy}, checked=False, **POOL) as rig:
        restored = []
        for turn in range(4):
            for n in range(8):
                ask(rig, text(900, 10 + 8 * turn + n), [200, 400, 600, 800], 3600, cache_salt="a")
            restored.append(ask(rig, text(1000), cache_salt="b"))
        # With no limit to the share, the same traffic does crowd it out.
        assert (min(restored[1:]) > 900) == (share < 1)


class Loop:
    """Stands in for the markers: every prompt past 600 tokens is in a loop that began at 448."""

    def __init__(self, query_end):
        self.query_end = query_end

    def find(self, tokens):
        return Boundaries(query_end=self.query_end if len(tokens) > 600 else None)


@pytest.mark.parametrize(
    ("policy", "query_end"),
    [("learned", 448), ("greedy-dual", 448), ("lru", 448), ("greedy-dual", None), ("lru", None)],
)
def test_a_long_tool_loop_keeps_its_querys_checkpoint_until_the_next_query(policy, query_end):
    with open_rig({"eviction": policy}, checked=False, **POOL) as rig:
        rig.cache.requests.markers = Loop(query_end)
        ask(rig, text(400))
        prompt = text(400) + text(150, 1)
        ask(rig, prompt, [448])
        for step in range(25):
            prompt = prompt + text(130, 10 + step)
            ask(rig, prompt)
        assert (ask(rig, prompt[:450] + text(30, 2)) == 448) == (query_end is not None)
        assert not any(each.kept for each in rig.core.victims.policy.checkpoints.values())
