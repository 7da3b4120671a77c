"""What is remembered of a prompt, so that a later one that parts from it can teach a habit."""

from msgspec import Struct

from sglang_gdn_cache.core.placement.boundaries import Anchor, Boundaries
from sglang_gdn_cache.core.placement.habits import Habits, Parting
from sglang_gdn_cache.core.prefix import Namespace


class Outline(Struct, frozen=True, gc=False):
    boundaries: Boundaries
    length: int
    start: int
    """How many leading tokens an earlier prompt had too."""
    end: int
    """The depth of the prompt's own checkpoint. A prompt that parts before it is a rewrite."""

    def around(self, depth: int) -> Parting:
        """How far `depth` lies past the nearest boundary of each kind, on either side of it."""
        listed = self.boundaries.listed(self.length)
        nearest: dict[tuple[str | int, bool], Anchor] = {}
        for anchor in sorted(listed, key=lambda each: abs(depth - listed[each])):
            nearest.setdefault((anchor[0], depth < listed[anchor]), anchor)
        return {anchor: depth - listed[anchor] for anchor in nearest.values()}


class Conversation(Struct, eq=False, gc=False):
    namespace: Namespace
    habits: Habits
    latest: Outline


class Turn(Struct, eq=False, gc=False):
    conversation: Conversation
    outline: Outline
    forks: tuple[int, ...]
    """Where the latest prompts have parted from this one. Another there teaches nothing."""
    followers: int = 0
