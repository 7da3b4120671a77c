"""The scheduler's one index of earlier prompts.

Placement, eviction, leases and reports all start from the landmarks that a request has passed.
Each keeps what it knows of a landmark under that landmark's name.
"""

from sglang_gdn_cache.core.landmarks import Landmark, Landmarks
from sglang_gdn_cache.core.placement.turns import Turn
from sglang_gdn_cache.core.request import Request

MAX_LANDMARKS = 1 << 17
TRAIL = 8
"""How many landmarks a request looks back. That is more than one turn leaves near its end."""


class History(Landmarks[Turn]):
    """A landmark's owner is the turn whose prompt first had the tokens just before it."""

    def __init__(self, capacity: int = MAX_LANDMARKS) -> None:
        super().__init__(capacity)
        self._version = 0

    def trail(self, request: Request) -> list[Landmark[Turn]]:
        """The deepest landmarks in the prompt of `request`, the deepest first."""
        if request.trail_version != self._version:
            request.trail_version = self._version
            request.trail = self.passed(request.fingerprint, request.prompt_length, TRAIL)
        return request.trail

    def at(self, request: Request, depth: int) -> Landmark[Turn]:
        """The landmark of the first `depth` tokens of `request`, which later prompts will find."""
        if depth not in request.landmarks:
            landmark = request.landmarks[depth] = self.note(request.fingerprint, depth)
            self._version += 1
            if landmark.owner is None and (turn := request.turn) is not None:
                landmark.owner = turn if depth > turn.outline.start else request.continues
        return request.landmarks[depth]

    def forget_turns(self) -> None:
        for landmark in self.by_name.values():
            landmark.owner = None
