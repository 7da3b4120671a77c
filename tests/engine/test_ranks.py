"""Four processes, as two stages of two ranks."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from sglang_gdn_cache.engine.scheduler.ranks import Ranks, SharedClock, differences


def test_each_difference_is_named_once_with_both_sides():
    same, other = {"--a": 1, "--b": "x"}, {"--a": 2, "--b": "x", "--c": 0}
    assert differences([[same, same]]) == []
    assert differences([[same, other, other]]) == [
        "--a is 1 on rank 0 and 2 on rank 1.",
        "--c is None on rank 0 and 0 on rank 1.",
    ]


def one_rank(number, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=number, world_size=4)
    tp, _ = torch.distributed.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    pp, _ = torch.distributed.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    sizes = {"tp_world_size": 2, "pp_size": 2, "pp_sync_window": 2}
    ranks = Ranks(SimpleNamespace(tp_group=tp, pp_group=pp, pp_rank=number // 2, **sizes))
    clock = SharedClock(ranks)
    clock.source = itertools.count(100 * number).__next__
    for second in range(10):
        ranks.next_round()
        clock.tick()
        assert (clock.now(), clock.now(), ranks.first(7 + number)) == (second, second, 7)
    ranks.require_agreement({"--a": 1})
    with pytest.raises(ValueError, match="is 1 on rank 0 of stage 0 and 2 on rank 1 of stage 1"):
        ranks.require_agreement({"--a": 1 + (number == 3)})


@pytest.mark.heavy
def test_all_take_the_first_ranks_time_and_all_stop_at_a_difference(tmp_path):
    torch.multiprocessing.start_processes(one_rank, (tmp_path / "store",), 4, start_method="fork")
