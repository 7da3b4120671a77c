"""What each agent of a closed loop sends, and how long it pauses."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, cycle, islice, pairwise
from statistics import median
from typing import NamedTuple

from sglang_gdn_cache.replay.results import Agents
from sglang_gdn_cache.replay.traces.conversations import conversations_of
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import Trace, prompt_runs

# No client answers faster. With no pause at all, a finished request's row is never given away.
LEAST_PAUSE = 0.1
_PAUSE_WITH_NO_TURNS = 1.0


class Turn(NamedTuple):
    position: int
    """The turn's index in the trace."""
    token: int
    """The token id of the turn's new tokens and of its reply."""
    pause: float
    """The seconds from the turn's answer to the agent's next request."""


class Scripts:
    """The turns that each agent sends, one conversation after another.

    The conversations form a ring, and the agents start evenly spread around it in time. So most
    start in mid-conversation and in mid-pause, as under a load that has run for long. A
    conversation that is run again gets new tokens, apart from those that it took from another.

    A pause is the trace's gap between two turns less the `recorded` time of the answer. It is at
    most --max-pause and at least LEAST_PAUSE.
    """

    def __init__(self, trace: Trace, agents: Agents, recorded: Timing) -> None:
        self._trace = trace
        conversations = conversations_of(trace)
        self._opener = {index: turns[0] for turns in conversations for index in turns}
        self._copies: Counter[int] = Counter()
        ring = [index for turns in conversations for index in turns]
        held = [recorded.held(request.output_len) for request in trace]
        gaps = {
            turn: trace[later].seconds - trace[turn].seconds - held[turn]
            for turns in conversations
            for turn, later in pairwise(turns)
        }
        usual = median(gaps.values() or [_PAUSE_WITH_NO_TURNS])
        self._pauses = [
            max(LEAST_PAUSE, min(gaps.get(index, usual), agents.max_pause))
            for index in range(len(trace))
        ]
        sends = list(accumulate((held[index] + self._pauses[index] for index in ring), initial=0.0))
        self.starts: list[float] = []
        """When each agent sends its first request."""
        self.turns: list[Iterator[Turn]] = []
        for agent in range(agents.count):
            start = sends[-1] * agent / agents.count
            first = bisect_left(sends, start)
            self.starts.append(sends[first] - start)
            self.turns.append(self._script(islice(cycle(ring), first, None)))

    def runs(self, turn: Turn) -> list[tuple[int, int]]:
        """The prompt as (token id, how many), in order."""
        opener, shift = self._opener[turn.position], turn.token - turn.position
        runs = prompt_runs(self._trace, turn.position)
        return [(owner + shift * (self._opener[owner] == opener), count) for owner, count in runs]

    def _script(self, indices: Iterator[int]) -> Iterator[Turn]:
        opener = copy = -1
        for index in indices:
            if self._opener[index] != opener or index == opener:
                opener = self._opener[index]
                copy = self._copies[opener]
                self._copies[opener] += 1
            yield Turn(index, index + copy * len(self._trace), self._pauses[index])
