"""Random servers and traffic, as Hypothesis strategies, and how a rig plays them."""

import random
from typing import NamedTuple

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.races.model import WORDS
from tests.races.rig import SPECULATION, open_rig, slots

LONGEST = 520


class Arrival(NamedTuple):
    parent: int
    """Which earlier request it forks, counted from the latest."""
    fork: str
    fresh_tokens: int
    new_tokens: int
    stop_after: int | None
    namespace: tuple
    hint: int | None
    priority: int


class Abort(NamedTuple):
    victim: int


class Scenario(NamedTuple):
    flags: dict
    options: dict
    seed: int
    script: list
    """Each event, with the iterations that follow it."""


def examples(count, **more):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        **more,
    )


def _one_of(*values):
    return st.sampled_from(values)


_ARRIVALS = st.builds(
    Arrival,
    parent=st.integers(0, 3),
    fork=_one_of("after the reply", "after the prompt", "in the middle", "nowhere"),
    fresh_tokens=_one_of(200, 0, 0, 1, 5, 16, 63, 64, 65, 128) | st.integers(0, 300),
    new_tokens=_one_of(17, 0, 1, 2, 3, 8, 40, 70),
    stop_after=st.none() | st.integers(1, 4) | st.integers(1, 40),
    namespace=_one_of(*[(None, None)] * 6, ("salt", None), (None, "adapter")),
    hint=st.none() | st.none() | st.integers(1, LONGEST),
    priority=_one_of(0, 0, 100),
)
_UPSETS = st.builds(Abort, st.integers(0, 3)) | _one_of(
    "retract one", "retract one", "retract all", "update weights", "flush", "drain"
)
_SCRIPTS = st.lists(
    st.tuples(
        st.integers(0, 2).flatmap(lambda kind: _ARRIVALS if kind < 2 else _UPSETS),
        _one_of(1, 0, 0, 2, 3, 6, 20, 50),
    ),
    min_size=8,
    max_size=24,
)


@st.composite
def scenarios(draw, speculative=False, unified=False):
    pool = draw(_one_of(6, 2, 3, 4, 9, 12, 40))
    flags = {
        "page_size": draw(_one_of(1, 16, 64)),
        "chunked_prefill_size": draw(_one_of(2048, 64, 128, 192, 256)),
        "max_mamba_cache_size": pool,
        "max_running_requests": min(pool, draw(_one_of(8, 2, 4))),
        "max_total_tokens": draw(_one_of(4096, 896, 1280)),
        "context_length": 800,
        "schedule_conservativeness": draw(_one_of(1.0, 0.01)),
        "disable_overlap_schedule": draw(_one_of(False, False, False, True)),
        "enable_priority_scheduling": draw(_one_of(False, False, True)),
    }
    if not flags["enable_priority_scheduling"]:
        flags["schedule_policy"] = draw(_one_of("fcfs", "lpm"))
    if unified:
        # Tokens and slots draw on one memory, so neither number is a limit of its own.
        flags |= {
            "enable_unified_memory": True,
            "max_mamba_cache_size": min(pool, 4),
            "max_running_requests": 8,
            "max_total_tokens": min(flags["max_total_tokens"], 1280),
        }
    if speculative:
        flags |= SPECULATION
    flags |= {"mamba_track_interval": 64, "cuts": draw(_one_of(False, False, True))}
    flags["enable_mixed_chunk"] = draw(st.booleans())
    options = {
        "eviction": draw(_one_of("learned", "lru", "greedy-dual")),
        "split_tokens": draw(_one_of(128, 16)),
        "chunk_tokens": draw(_one_of(64, 1, 512)),
        "tail_tokens": draw(_one_of(16, 1)),
        "max_waits": draw(_one_of(3, 0)),
    }
    return Scenario(flags, options, draw(st.integers(0, 1 << 16)), draw(_SCRIPTS))


def eventful(speculative=False):
    """One that mixes, restores, retracts and evicts, whatever Hypothesis happens to draw."""
    flags = slots(4) | {"enable_mixed_chunk": True, "chunked_prefill_size": 128}
    if speculative:
        flags |= SPECULATION | {"mamba_track_interval": 64}
    turn = Arrival(0, "after the reply", 100, 70, None, (None, None), None, 0)
    return Scenario(
        flags, {}, 0, [(turn, 6), (turn, 6), ("retract all", 1), ("drain", 0), (turn, 1)]
    )


def play(scenario, checked=True):
    flags, options, seed, script = scenario
    rng = random.Random(seed)
    with open_rig(options, seed, checked, **flags) as rig:
        upsets = {
            "retract one": rig.retract_one,
            "retract all": rig.retract_all,
            "update weights": lambda: rig.retract_all(flush=True),
            "flush": rig.flush,
            "drain": rig.drain,
        }
        for event, iterations in script:
            if isinstance(event, Arrival):
                _arrive(rig, event, rng)
            elif not isinstance(event, Abort):
                upsets[event]()
            elif unfinished := [req for req in reversed(rig.reqs) if not req.finished()]:
                victim = unfinished[event.victim % len(unfinished)]
                rig.seen[f"abort in {victim.owner_list.kind.name}"] += 1
                rig.abort(victim)
            rig.step(iterations)
    return rig


def _arrive(rig, arrival, rng):
    prefix = []
    if rig.reqs and arrival.fork != "nowhere":
        parent = rig.reqs[-1 - arrival.parent % len(rig.reqs)]
        length = len(parent.origin_input_ids)
        if arrival.fork == "after the reply":
            length += rig.reply_length(parent)
        elif arrival.fork == "in the middle":
            length = rng.randrange(length)
        prefix = rig.model.tokens[parent.rid][:length]
    fresh = rng.choices(range(WORDS), k=arrival.fresh_tokens or int(not prefix))
    prompt = (prefix + fresh)[:LONGEST]
    salt, lora_id = arrival.namespace
    rig.submit(
        prompt,
        arrival.new_tokens,
        arrival.stop_after,
        hints=[arrival.hint % len(prompt) + 1] if arrival.hint else [],
        cache_salt=salt,
        lora_id=lora_id,
        priority=arrival.priority if rig.scheduler.enable_priority_scheduling else None,
    )
