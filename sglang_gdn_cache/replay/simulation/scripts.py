"""What each agent of a closed loop sends, and when."""

import random
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, count
from statistics import median
from typing import NamedTuple

from sglang_gdn_cache.replay.results import Agents
from sglang_gdn_cache.replay.traces.conversations import conversations_of, cues_of
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import Trace, prompt_runs

# No client answers faster. With no pause at all, a finished request's row is never given away.
LEAST_PAUSE = 0.1
_PAUSE_WITH_NO_TURNS = 1.0
# AgentX enters a session between these parts of its recorded time.
_ENTRY = 0.25, 0.75


@dataclass(eq=False)
class _Play:
    """One agent's run through one session, with its sub-agents."""

    agent: int
    session: int
    shift: int
    """What is added to the session's token ids, so that no other play of it shares them."""
    left: int
    """The requests that have not been answered."""
    awaited: dict[int, int] = field(default_factory=dict)
    """For each request, how many answers it still waits for."""
    due: dict[int, float] = field(default_factory=dict)


class Turn(NamedTuple):
    position: int
    """The turn's index in the trace."""
    play: _Play
    is_warm_up: bool = False
    """Whether the turn asks for one token only."""

    @property
    def token(self) -> int:
        """The token id of the turn's new tokens and of its reply."""
        return self.position + self.play.shift


Sends = list[tuple[float, Turn]]
"""Turns, each with the time at which it is sent."""


class Scripts:
    """Each agent plays one session after another.

    The sessions form a ring, and the agents start evenly spread around it in time. So most start
    in mid-conversation and in mid-pause, as under a load that has run for long. A session that is
    played again gets new tokens, apart from those that it took from another. A pause is at most
    --max-pause and at least LEAST_PAUSE.
    """

    def __init__(self, trace: Trace, agents: Agents, recorded: Timing) -> None:
        self._trace, self._agents, self._recorded = trace, agents, recorded
        self._sessions = conversations_of(trace)
        self._session_of = {i: at for at, turns in enumerate(self._sessions) for i in turns}
        self._plays: Counter[int] = Counter()
        cues = cues_of(trace, recorded)
        self._after = [[(at, self._limited(pause)) for at, pause in cue.after] for cue in cues]
        self._followers: list[list[tuple[int, float]]] = [[] for _ in trace]
        for index, after in enumerate(self._after):
            for earlier, pause in after:
                self._followers[earlier].append((index, pause))
        pauses = [after[0][1] for after in self._after if after]
        self._usual_pause = self._limited(median(pauses or [_PAUSE_WITH_NO_TURNS]))

    def start(self) -> Sends:
        """Return the turns that wait for no answer."""
        ring = [(at, i) for at, turns in enumerate(self._sessions) for i in range(len(turns))]
        spans = (self._span(self._sessions[session][turn]) for session, turn in ring)
        times, sends = list(accumulate(spans, initial=0.0)), []
        for agent in range(self._agents.count):
            start = times[-1] * agent / self._agents.count
            first = bisect_left(times, start)
            sends += self._enter(agent, *ring[first % len(ring)], times[first] - start)
        return sends

    def answered(self, turn: Turn, now: float) -> Sends:
        """Return the turns that waited for no other answer than that of `turn`."""
        play, sends = turn.play, []
        for index, pause in self._followers[turn.position]:
            play.due[index] = max(play.due.get(index, now), now + pause)
            play.awaited[index] -= 1
            if not play.awaited[index]:
                sends.append((play.due.pop(index), Turn(index, play)))
        play.left -= 1
        return sends if play.left else self._next_play(play, now)

    def runs(self, turn: Turn) -> list[tuple[int, int]]:
        """The prompt as (token id, how many), in order."""
        play = turn.play
        return [
            (owner + play.shift * (self._session_of[owner] == play.session), length)
            for owner, length in prompt_runs(self._trace, turn.position)
        ]

    def _next_play(self, last: _Play, now: float) -> Sends:
        session = (last.session + 1) % len(self._sessions)
        return self._enter(last.agent, session, 0, now + self._usual_pause)

    def _enter(self, agent: int, session: int, first: int, now: float) -> Sends:
        """Begin to play a session at its turn `first`, as if those before had been answered."""
        turns = self._sessions[session][first:]
        play = _Play(agent, session, self._plays[session] * len(self._trace), len(turns))
        self._plays[session] += 1
        for index in turns:
            play.awaited[index] = sum(earlier >= turns[0] for earlier, _ in self._after[index])
        start = self._trace[turns[0]].seconds
        return [
            (
                now + min(self._trace[index].seconds - start, self._agents.max_pause),
                Turn(index, play),
            )
            for index in turns
            if not play.awaited[index]
        ]

    def _span(self, index: int) -> float:
        """The seconds from a turn's sending to that of the next."""
        pause = min((pause for _, pause in self._followers[index]), default=self._usual_pause)
        return self._recorded.held(self._trace[index].output_len) + pause

    def _limited(self, pause: float) -> float:
        return max(LEAST_PAUSE, min(pause, self._agents.max_pause))


class AgentxScripts(Scripts):
    """AgentX's rules: each agent enters a session in mid-course, and warms up without pauses.

    The warm-up is the request before the entry and `Agents.warm_up_requests` more. When every
    agent has had those answered, each goes on after its next pause.
    """

    def start(self) -> Sends:
        rng, sends = random.Random(0), []
        self._drawn = count()
        self._warm_ups = [1 + self._agents.warm_up_requests] * self._agents.count
        self._unanswered = 0
        self._parked: Sends = []
        """The first measured turns, each with its pause."""
        for agent in range(self._agents.count):
            session = next(self._drawn) % len(self._sessions)
            times = [self._trace[index].seconds for index in self._sessions[session]]
            entry = times[0] + rng.uniform(*_ENTRY) * (times[-1] - times[0])
            sends += self._enter(agent, session, max(bisect_left(times, entry) - 1, 0), 0.0)
        return self._hurried(sends, 0.0)

    def answered(self, turn: Turn, now: float) -> Sends:
        sends = super().answered(turn, now)
        if not turn.is_warm_up:
            return sends
        self._unanswered -= 1
        sends = self._hurried(sends, now)
        if self._unanswered:
            return sends
        least = min(pause for pause, _ in self._parked)
        return [(now + pause - least, parked) for pause, parked in self._parked]

    def _hurried(self, sends: Sends, now: float) -> Sends:
        """Send at once those that belong to the warm-up, and park the others."""
        hurried = []
        for seconds, turn in sends:
            if self._warm_ups[turn.play.agent]:
                self._warm_ups[turn.play.agent] -= 1
                hurried.append((now + LEAST_PAUSE, turn._replace(is_warm_up=True)))
            else:
                self._parked.append((seconds - now, turn))
        self._unanswered += len(hurried)
        return hurried

    def _next_play(self, last: _Play, now: float) -> Sends:
        session = next(self._drawn) % len(self._sessions)
        return self._enter(last.agent, session, 0, now + LEAST_PAUSE)
