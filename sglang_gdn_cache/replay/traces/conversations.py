"""Which requests of a trace are turns of one conversation, and what its times imply."""

from collections import Counter
from itertools import pairwise
from statistics import median

from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import Cue, Trace

# If this many requests diverge from one prompt at one depth, they only share a system prompt.
_FORKS = 3
_FASTEST_TOKEN_SECONDS = 0.0005
_LONGEST_USUAL_GAP = 3600
_MOST_REQUESTS_A_SECOND = 1000
_ENOUGH_REQUESTS = 20


def conversations_of(trace: Trace) -> list[list[int]]:
    """Group a trace into conversations, each a list of the indices of its turns.

    Unless the trace names its sessions, a request is a conversation's next turn if it repeats at
    least half of the latest turn's prompt. Three or more that diverge at one depth, as they do
    after a system prompt, are not.
    """
    if trace[0].cue is not None:
        named: dict[int, list[int]] = {}
        for index, request in enumerate(trace):
            assert request.cue is not None
            named.setdefault(request.cue.session, []).append(index)
        return list(named.values())
    forks = Counter((request.source, request.shared) for request in trace)
    found: list[list[int]] = []
    turns_of: list[list[int]] = []
    for index, request in enumerate(trace):
        turns = turns_of[request.source] if request.shared else []
        if (
            not turns
            or forks[request.source, request.shared] >= _FORKS
            or 2 * request.shared < trace[turns[-1]].prompt_len
        ):
            found.append(turns := [])
        turns.append(index)
        turns_of.append(turns)
    return found


def cues_of(trace: Trace, recorded: Timing) -> list[Cue]:
    """Return the trace's own cues, or else pauses of each gap less the `recorded` answer's time."""
    if trace[0].cue is not None:
        return [request.cue for request in trace if request.cue is not None]
    cues = {}
    for session, turns in enumerate(conversations_of(trace)):
        cues[turns[0]] = Cue(session)
        for turn, later in pairwise(turns):
            answered = trace[turn].seconds + recorded.held(trace[turn].output_len)
            cues[later] = Cue(session, ((turn, trace[later].seconds - answered),))
    return [cues[index] for index in range(len(trace))]


def implausible_times(trace: Trace) -> str | None:
    """Return why a trace's times cannot be those of real traffic, or None if they can."""
    span = trace[-1].seconds - trace[0].seconds
    pairs = [
        (trace[later].seconds - trace[earlier].seconds, trace[earlier].output_len)
        for turns in conversations_of(trace)
        for earlier, later in pairwise(turns)
    ]
    many = len(trace) >= _ENOUGH_REQUESTS
    if many and not span:
        return "All requests have the same timestamp. Give each the time at which it was sent."
    larger = "If they are in seconds, give --time-unit s."
    smaller = "If they are in micro- or nanoseconds, give --time-unit us or ns."
    if pairs:
        gap, reply = median(gap for gap, _ in pairs), median(reply for _, reply in pairs)
        if gap < reply * _FASTEST_TOKEN_SECONDS:
            return (
                f"The times are implausible: a turn follows the last after {gap * 1000:.3g} ms, "
                f"too soon for a reply of {reply:.0f} tokens. {larger}"
            )
        if gap > _LONGEST_USUAL_GAP:
            return (
                "The times are implausible: a turn follows the last after "
                f"{gap / 3600:,.1f} hours. {smaller}"
            )
    if many and len(trace) > span * _MOST_REQUESTS_A_SECOND:
        return f"The times are implausible: {len(trace) / span:,.0f} requests a second. {larger}"
    if many and span > len(trace) * _LONGEST_USUAL_GAP:
        return f"The times are implausible: they span {span / 86400:,.0f} days. {smaller}"
    return None
