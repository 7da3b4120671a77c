import pytest

from sglang_gdn_cache.harness.capacity import measure_capacity
from sglang_gdn_cache.harness.metrics import require_no_leak
from sglang_gdn_cache.harness.reference import TOLERANCE

pytestmark = pytest.mark.live


def test_32_requests_decode_at_once_on_40_slots(server, reference):
    capacity = measure_capacity(server, reference, requests=32)
    assert (capacity.at_once, capacity.retractions) == (32, 0)
    assert capacity.worst_error <= TOLERANCE
    require_no_leak(server, pool=40)
