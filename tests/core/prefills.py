"""Random prompts, and the forwards that a placement makes of them."""

from dataclasses import replace
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.core.placement import habits
from sglang_gdn_cache.core.placement.exact import Prompt, Saved

quick = settings(derandomize=True, max_examples=200, deadline=None)
PAGES = st.sampled_from([1, 2, 16, 64, 128, 256])


class Step(NamedTuple):
    start: int
    end: int
    saves: Saved


def expecting(placement, prompt):
    """The prompt with the partings that a new tenant's is expected to have."""
    end = placement.prompt_end(prompt.length, prompt.boundaries)
    found, _ = habits.expect(habits.INNATE, prompt.boundaries, prompt.length, prompt.restored, end)
    return replace(prompt, expected=found)


def prefill(placement, prompt, chunk=1 << 20):
    """The forwards of a prefill that is granted every save."""
    prompt = expecting(placement, prompt)
    wanted, start, saved, steps = placement.targets(prompt), prompt.restored, prompt.restored, []
    while start < prompt.length:
        end = min(start + chunk, prompt.length)
        end = placement.cut(wanted, start, end) or end
        saves = placement.saves(wanted, start, end, saved, more=end < prompt.length)
        steps.append(Step(start, end, saves))
        saved = max([saved, *depths(steps[-1:])])
        start = end
    return steps


def targets(steps):
    return [p for *_, (snapshots, promotion) in steps for p in (*snapshots, promotion) if p]


def depths(steps):
    return [target.depth for target in targets(steps)]


@st.composite
def cases(draw, kind, hinted=True, starts=True):
    page, length = draw(PAGES), draw(st.integers(1, 300) | st.integers(1, 20_000))
    depth = st.integers(0, length - 1)
    restored = draw(st.just(0) | depth) // page * page
    marks = sorted(draw(st.tuples(depth, depth, depth)))
    prompt = Prompt(
        length,
        restored,
        shared=max(restored, draw(st.just(0) | depth)),
        boundaries=Boundaries(*marks) if starts and draw(st.booleans()) else Boundaries(),
        hints=tuple(sorted(draw(st.sets(st.integers(1, length), max_size=4 * hinted)))),
    )
    chunk = draw(st.sampled_from([256, 512, 768, 2048, 8192]))
    placement = kind(page, tail_tokens=draw(st.sampled_from([16, 1, 100])))
    matched = draw(st.sampled_from([0, prompt.shared]))
    return placement, expecting(placement, replace(prompt, matched=matched)), chunk


def before(placement, prompt, depth, saved):
    """How far short of `depth` the deepest usable checkpoint falls."""
    return depth - max(d for d in [prompt.restored, *saved] if d <= depth)
