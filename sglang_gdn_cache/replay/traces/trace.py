"""A trace, reduced to what a prefix cache can see: the prefixes that its requests share."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_REQUEST_TOKENS = 1 << 22
MAX_REQUESTS = 5_000_000
SESSION_SECONDS = 48.0
"""The time between the starts of two sessions, where a trace does not say when each began."""


class Cue(NamedTuple):
    """When a recorded session sends a request."""

    session: int
    after: tuple[tuple[int, float], ...] = ()
    """The earlier requests whose answers it waits for, each with the pause that follows."""
    sub_agent: int = 0
    """Which of the session's sub-agents sends it, or 0 for the agent itself."""


@dataclass(frozen=True, slots=True)
class Request:
    """One request of a trace.

    Its first `shared` tokens are those of request `source`, counting that request's reply. The
    rest, including its own reply, appear in no earlier request.
    """

    seconds: float
    prompt_len: int
    output_len: int
    source: int = -1
    shared: int = 0
    cue: Cue | None = None
    """None if the trace names no sessions, which must then be found from what prompts share."""
    last_message: int | None = None
    """Where the last message starts, if the prompt is a chat that ends in a generation prompt."""

    @property
    def reusable(self) -> int:
        """The most that any cache can serve: the last prompt token is always computed."""
        return min(self.shared, self.prompt_len - 1)


Trace = Sequence[Request]


def prompt_runs(trace: Trace, index: int) -> list[tuple[int, int]]:
    """The prompt as (request that first had these tokens, how many), in order."""
    runs = []
    end = trace[index].prompt_len
    while end:
        request = trace[index]
        if request.shared < end:
            runs.append((index, end - request.shared))
            end = request.shared
        index = request.source
    return runs[::-1]


def prompt_tokens(trace: Trace, index: int) -> array:
    """Make up a request's prompt. Each token's id is the index of the request that had it first."""
    return tokens_of(prompt_runs(trace, index))


def tokens_of(runs: Sequence[tuple[int, int]]) -> array:
    tokens = array("q")
    for token, count in runs:
        tokens += array("q", [token]) * count
    return tokens
