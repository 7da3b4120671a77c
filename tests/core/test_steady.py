from array import array

from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Ledger, Role, Slot
from sglang_gdn_cache.core.steady import SteadyRows


def decoding(depth):
    return Request("", array("q"), 0, live=Slot(0, Role.LIVE, warm=True, depth=depth, writer=1))


def test_a_slot_counts_only_the_decodes_that_its_row_was_in():
    coasting = SteadyRows(Ledger(print))
    stays, leaves, new, newer = map(decoding, (10, 20, 0, 0))
    for request in stays, leaves:
        coasting.add(request, wake_after=None)
    assert coasting.decode([stays, leaves], step=2) == []
    assert coasting.decode([new, stays, newer], step=5) == [new, newer]
    coasting.settle(stays)
    assert [(each.live.depth, each.live.writer) for each in (stays, leaves)] == [(12, 5), (21, 2)]


def test_a_row_is_handed_back_for_the_decode_that_it_asked_for():
    coasting, row = SteadyRows(Ledger(print)), decoding(13)
    coasting.add(row, wake_after=3)
    assert [coasting.decode([row], step) for step in (2, 3, 4)] == [[], [], [row]]
    assert (row.live.depth, row.live.writer) == (15, 3)
