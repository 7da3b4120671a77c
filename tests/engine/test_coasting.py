import pytest

from sglang_gdn_cache.core.slots import Role, Slot
from sglang_gdn_cache.engine.scheduler.coasting import Coasting
from sglang_gdn_cache.engine.scheduler.steps import Steps
from tests.races.rig import open_rig, text


def live(depth):
    return Slot(None, Role.LIVE, warm=True, depth=depth, writer=1)


def test_a_slot_counts_only_the_decodes_that_its_row_was_in():
    coasting, slots = Coasting(), {"stays": live(10), "leaves": live(20)}
    for req, slot in slots.items():
        coasting.add(req, slot, wake_after=None)
    assert coasting.decode(["stays", "leaves"], step=2) == []
    assert coasting.decode(["new", "stays", "newer"], step=5) == ["new", "newer"]
    coasting.settle("stays")
    assert [(slot.depth, slot.writer) for slot in slots.values()] == [(12, 5), (21, 2)]


def test_a_row_is_handed_back_for_the_decode_that_it_asked_for():
    coasting, slot = Coasting(), live(13)
    coasting.add("row", slot, wake_after=3)
    assert [coasting.decode(["row"], step) for step in (2, 3, 4)] == [[], [], ["row"]]
    assert (slot.depth, slot.writer) == (15, 3)


@pytest.mark.parametrize("new_tokens", [5, 200])
def test_a_row_that_only_continues_is_visited_once(new_tokens, monkeypatch):
    visits, decode_row = [], Steps._decode_row
    monkeypatch.setattr(Steps, "_decode_row", lambda *args: visits.append(decode_row(*args)))
    with open_rig() as rig:
        rig.ask(text(20), new_tokens=new_tokens)
    assert len(visits) == 1
