"""What is remembered of a prompt, so that a later one that parts from it can teach a habit."""

from msgspec import Struct

from sglang_gdn_cache.core.placement.boundaries import Boundaries
from sglang_gdn_cache.core.placement.habits import Habits
from sglang_gdn_cache.core.prefix import Namespace


class Outline(Struct, frozen=True, gc=False):
    boundaries: Boundaries
    length: int
    start: int
    """How many leading tokens an earlier prompt had too."""
    end: int
    """The depth of the prompt's own checkpoint. A prompt that parts before it is a rewrite."""


class Conversation(Struct, eq=False, gc=False):
    namespace: Namespace
    habits: Habits
    latest: Outline


class Turn(Struct, eq=False, gc=False):
    conversation: Conversation
    outline: Outline
    parted_at: int
    """Where the latest prompt parted from this one. Another that parts there teaches nothing."""
    followers: int = 0
