from types import SimpleNamespace

import pytest

from sglang_gdn_cache.engine.frontend.hints import add, check, check_request, ttls_of


def positions_of(req):
    return tuple(sorted(ttls_of(req)))


def req(custom_params, length=100):
    return SimpleNamespace(
        sampling_params=SimpleNamespace(custom_params=custom_params), origin_input_ids=[0] * length
    )


def test_depths_come_sorted_and_once_with_negative_ones_counted_from_the_end():
    hints = [100, -30, 1, 70]
    check(hints, 100)
    assert positions_of(req({"gdn_checkpoints": hints})) == (1, 70, 100)


@pytest.mark.parametrize("params", [None, {}, {"other": 1}, {"gdn_checkpoints": []}])
def test_a_request_without_hints_names_no_depth(params):
    assert positions_of(req(params)) == ()


@pytest.mark.parametrize("bad", [0, 101, -100, 1.0, "5", True, None, [5]])
def test_a_bad_hint_is_named_by_index_and_value(bad):
    with pytest.raises(ValueError, match=r"gdn_checkpoints\[1\]") as error:
        check([5, bad], 100)
    assert str(error.value).endswith(f"got {bad!r}")


@pytest.mark.parametrize(("hints", "why"), [(5, "must be a list"), ([1, 2, 3, 4, 5], "limit is 4")])
def test_hints_are_a_short_list(hints, why):
    with pytest.raises(ValueError, match=why):
        check(hints, 100)


@pytest.mark.parametrize(
    ("hints", "kept"), [([50, 500, "x"], (50,)), ("x", ()), ([1, 2, 3, 4, 5], (1, 2, 3, 4))]
)
def test_the_scheduler_survives_hints_that_nobody_checked(hints, kept):
    assert positions_of(req({"gdn_checkpoints": hints})) == kept


def test_a_mark_that_does_not_fit_the_prompt_is_left_out_and_refuses_nothing():
    params = {"custom_params": {"gdn_checkpoints": [5]}}
    add(params, [(500, 300), (-10, 3600)])
    check_request(SimpleNamespace(sampling_params=params), [0] * 100)
    assert ttls_of(req(params["custom_params"])) == {5: 300, 90: 3600}
