from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_gdn_cache.core.prefix import common_length
from sglang_gdn_cache.core.request import Request
from tests.core.world import text

quick = settings(derandomize=True, max_examples=50, deadline=None)


@quick
@given(*[st.integers(0, 90)] * 4)
def test_the_common_length_is_exact_if_it_reaches_what_is_asked(shared, first, second, known):
    a, b = (array("q", text(shared) + [-i] * n) for i, n in ((1, first), (2, second)))
    assert common_length(a, b, known) == (shared if shared >= known else 0)


@quick
@given(st.lists(st.integers(0, 99)), st.integers(1, 99))
def test_a_prefixs_name_depends_on_its_tokens_and_not_on_what_was_named_before(earlier, depth):
    one, same, other = (Request("", array("q", [first, *text(99)]), 100) for first in (0, 0, 1))
    for each in earlier:
        one.prefix(each)
    assert one.prefix(depth) == same.prefix(depth) != other.prefix(depth)
