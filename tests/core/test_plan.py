import pytest

from sglang_gdn_cache.core.plan import needs_fill
from sglang_gdn_cache.core.slots import Role, Slot, StateError

COLD = Slot(1, Role.LIVE, writer=4)
WARM = Slot(2, Role.LIVE, warm=True, depth=64)
SAVED = Slot(3, Role.CHECKPOINT, warm=True, depth=64)


def test_a_warm_slot_continues():
    assert not needs_fill(WARM, None, 64)


def test_a_cold_slot_is_filled_from_its_source_or_with_zeros():
    assert needs_fill(COLD, SAVED, 64)
    assert needs_fill(COLD, None, 0)


@pytest.mark.parametrize(
    ("live", "source", "depth"),
    [
        pytest.param(COLD, None, 64, id="a prefix with no source"),
        pytest.param(COLD, SAVED, 63, id="a source that is too deep"),
        pytest.param(COLD, SAVED, 65, id="a source that is too shallow"),
        pytest.param(COLD, SAVED, 0, id="a source with no prefix"),
        pytest.param(COLD, Slot(3, Role.RESERVED, depth=64), 64, id="a cold source"),
        pytest.param(WARM, None, 0, id="a warm slot with no prefix"),
        pytest.param(WARM, SAVED, 65, id="a warm slot at another depth"),
    ],
)
def test_a_row_without_its_own_state_is_an_error(live, source, depth):
    with pytest.raises(StateError, match=f"from depth {depth}"):
        needs_fill(live, source, depth)
