import pytest

from sglang_gdn_cache.engine.frontend.anthropic import count_creation


@pytest.mark.parametrize(("saved", "created"), [(0, 0), (100, 0), (130, 30)])
def test_the_three_counts_add_up_to_the_prompt(saved, created):
    usage = {"input_tokens": 50, "cache_read_input_tokens": 100}
    count_creation(usage, saved, [])
    assert (usage["cache_creation_input_tokens"], sum(usage.values())) == (created, 150)


@pytest.mark.parametrize(
    ("hints", "split"),
    [
        ([(140, 300)], (40, 0)),
        ([(110, 3600), (-10, 300)], (30, 10)),
        ([(110, 300), (-10, 3600)], (0, 40)),
        ([(90, 3600), (140, 300)], (40, 0)),
    ],
)
def test_a_created_token_counts_under_the_longest_ttl_of_the_marks_from_it_on(hints, split):
    usage = {"input_tokens": 50, "cache_read_input_tokens": 100}
    count_creation(usage, 140, hints)
    names = "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"
    assert usage["cache_creation"] == dict(zip(names, split, strict=True))
