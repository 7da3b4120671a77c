import pytest

from sglang_gdn_cache.harness.reference import TOLERANCE
from testbed.capacity import measure_capacity
from testbed.metrics import require_no_leak

pytestmark = pytest.mark.live


def test_32_requests_decode_at_once_on_40_slots(server, reference):
    capacity = measure_capacity(server, reference, requests=32)
    assert (capacity.at_once, capacity.retractions) == (32, 0)
    assert capacity.worst_error <= TOLERANCE
    require_no_leak(server, pool=40)
