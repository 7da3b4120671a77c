"""The index of earlier prompts, against a plain search of all that it was told."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_gdn_cache.core.landmarks import Landmarks

DEPTHS = st.integers(0, 9000) | st.sampled_from([0, 255, 256, 4095, 4096, 4097])
PROMPTS = st.sampled_from([(0, 0), (1, 100), (2, 256), (3, 4100), (4, 4100)])


def name_of(prompt):
    """A prompt has a number, and shares its first so many tokens with the others."""
    number, shared = prompt
    return lambda depth: hash((depth, number if depth > shared else -1))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(PROMPTS, DEPTHS), max_size=30), PROMPTS, DEPTHS, st.integers(1, 9))
def test_a_prompt_passes_the_deepest_of_the_latest_landmarks(noted, prompt, length, most):
    landmarks, latest = Landmarks(capacity=12), {}
    for earlier, depth in noted:
        landmarks.note(name_of(earlier), depth).owner = earlier
        latest.pop(name := name_of(earlier)(depth), None)
        latest[name] = depth
    kept = list(latest.items())[-12:]
    depths = [at for name, at in kept if at <= length and name == name_of(prompt)(at)]
    found = landmarks.passed(name_of(prompt), length, most)
    assert [each.depth for each in found] == sorted(depths, reverse=True)[:most]
    assert sum(sum(counts.values()) for counts in landmarks._cells_in.values()) == len(kept)


def test_a_landmark_that_prompts_keep_passing_outlasts_newer_ones():
    landmarks = Landmarks(capacity=3)
    landmarks.note(name_of((0, 0)), 50)
    for number in range(1, 10):
        landmarks.note(name_of((number, 0)), 70)
        assert len(landmarks.passed(name_of((0, 0)), 60, 1)) == 1
