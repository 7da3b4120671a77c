"""Where a wait for a copy would block the scheduler, the next victims are copied beforehand."""

import itertools
import random
from contextlib import ExitStack
from unittest import mock

import pytest
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.core.eviction.ahead import VictimsAhead
from sglang_gdn_cache.core.reporting.reasons import Tier
from sglang_gdn_cache.engine.scheduler.tiers.host import HostTier
from tests.engine.tiered import UNIFIED, open_tiers
from tests.races.rig import text

SIZES = {"max_total_tokens": 8192, "max_mamba_cache_size": 32, "hicache_ratio": 3}
blocking_modes = pytest.mark.parametrize("mode", ["unified", "storage"])


def chat(mode, folder, lag=0):
    """Run more conversations than the device holds, and return how often a copy was waited for.

    With `lag`, a copy reads the device only after so many polls, unless it is waited for.
    """
    flags = UNIFIED if mode == "unified" else {"folder": folder, "page_size": 16}
    rng, histories = random.Random(0), [text(300, each) for each in range(30)]
    with (
        open_tiers(**SIZES, **flags, hicache_write_policy="write_back") as tiers,
        ExitStack() as stack,
    ):
        controller, waits, polls = tiers.cache.cache_controller, [], itertools.count(1)
        check, start = UnifiedRadixCache.writing_check, controller.start_writing

        def writing_check(cache, write_back=False, *more):
            if write_back and cache.ongoing_write_through:
                waits.append(start())
            check(cache, write_back, *more)

        controller.start_writing = lambda: next(polls) % (lag + 1) or start()
        stack.enter_context(mock.patch.object(UnifiedRadixCache, "writing_check", writing_check))
        for turn in range(160):
            at = rng.randrange(len(histories))
            tiers.submit(histories[at] + (new := text(rng.randint(40, 90), 100 + turn)), 3)
            histories[at] += new
            for _ in range(4):
                tiers.step()
        tiers.drain()
        assert tiers.core.stats.tier_restores[Tier.HOST] > 20
        return len(waits)


@pytest.mark.parametrize(("mode", "lag"), [("unified", 20), ("storage", 5)])
def test_few_evictions_wait_for_a_copy(mode, lag, tmp_path):
    ahead = chat(mode, tmp_path / "ahead", lag)
    with mock.patch.object(HostTier, "blocks", False):
        assert ahead < chat(mode, tmp_path / "on demand") / 10


@blocking_modes
def test_a_copy_that_runs_late_still_reads_the_right_state(mode, tmp_path):
    assert chat(mode, tmp_path, lag=200) > 10


def test_the_rig_sees_a_node_that_is_freed_ahead_of_its_copy(tmp_path):
    def unsettled(self, node):
        return self._core.node_by_id(node)

    with (
        mock.patch.object(HostTier, "_settle", unsettled),
        pytest.raises(AssertionError, match=r"a wrong state|still reads its device slots"),
    ):
        chat("storage", tmp_path, lag=40)


def test_nothing_is_copied_ahead_where_a_fence_spares_the_wait():
    with mock.patch.object(VictimsAhead, "_fill") as fill, open_tiers() as tiers:
        tiers.flood(12)
        assert tiers.tiers()[Tier.HOST] and not fill.called
