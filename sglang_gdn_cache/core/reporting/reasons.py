"""Why a request missed, why a save was skipped, and what became of a guess."""

from enum import StrEnum
from typing import NamedTuple

from sglang_gdn_cache.core.reporting.repeats import Repeat

# Unrelated prompts share this much by their template's opening, or by chance.
INCIDENTAL_TOKENS = 16


class Tier(StrEnum):
    DEVICE = "device"
    HOST = "host"
    STORAGE = "storage"


class Reason(StrEnum):
    HIT = "hit"
    NEW_PROMPT = "new_prompt"
    NOT_CHECKPOINTED = "not_checkpointed"
    SAVE_SKIPPED = "save_skipped"
    EVICTED = "evicted"
    VARIES_EARLY = "varies_early"
    PROMPT_LOGPROBS = "prompt_logprobs"
    OTHER_KEY = "other_key"
    NOT_LOADED = "not_loaded"
    STORAGE_MISMATCH = "storage_mismatch"
    STORAGE_UNADOPTED = "storage_unadopted"
    STORAGE_DAMAGED = "storage_damaged"


class Skip(StrEnum):
    DUPLICATE = "duplicate"
    """Another row is saving the same prefix."""
    EXISTS = "exists"
    """The prefix has a checkpoint already."""
    UNPROMOTABLE = "unpromotable"
    """The state is off a page boundary, or its depth is not that of the tokens."""
    NO_SLOT = "no_slot"
    """Every slot is live, reserved or pinned."""
    NOT_WORTH_IT = "not_worth_it"
    """The save is worth less than the checkpoint that it would evict, or no prompt comes back."""
    CANCELLED = "cancelled"
    """The request left between reserve and publish."""


class Outcome(StrEnum):
    """What became of a guess at a chat's next turn."""

    COMPUTED = "computed"
    NOT_NEEDED = "not_needed"
    """The next prompt will extend the reply, or has been computed already."""
    OVERTAKEN = "overtaken"
    """The next turn came before the guess was done."""
    NO_TIME = "no_time"
    """The server was busy for so long that newer guesses pushed this one out."""
    NO_ROOM = "no_room"
    """The guess is worth less than what it would evict."""
    NO_RETURNS = "no_returns"
    """Too few of the guesses before it have been used."""
    CANCELLED = "cancelled"
    """A control request came first."""


class Loss(NamedTuple):
    """A checkpoint on a prompt's path that would have served it."""

    depth: int
    reason: Reason
    tier: Tier | None = None
    """The checkpoint's last tier, on a server with a host tier."""


class Report(NamedTuple):
    """How much of a request's prompt was reused, and why no more was."""

    kv_matched: int
    restored: int
    reason: Reason
    repeat: Repeat | None = None
    tier: Tier | None = None
    """Where the restored checkpoint came from."""
    lost_in: Tier | None = None

    def as_json(self) -> dict[str, object]:
        fields: dict[str, object] = {"kv_matched": self.kv_matched, "restored": self.restored}
        fields["reason"] = self.reason.value
        if self.tier is not None:
            fields["tier"] = self.tier.value
        if self.lost_in is not None:
            fields["lost_in"] = self.lost_in.value
        if self.repeat is not None:
            fields |= {"parted_at": self.repeat.parted_at, "repeated": self.repeat.tokens}
        return fields


def explain(kv_matched: int, restored: int, loss: Loss | None, slack: int) -> tuple[Reason, int]:
    """A match's reason, and the known tokens that it computes again.

    A restore within `slack` tokens of all that was known is a hit, since checkpoints
    fall on a grid and short of a prompt's end.
    """
    lost = max(kv_matched, loss.depth if loss else 0, restored) - restored
    if restored and lost < slack:
        return Reason.HIT, lost
    if loss is not None and (not restored or loss.depth - restored >= slack):
        return loss.reason, lost
    if kv_matched < INCIDENTAL_TOKENS:
        return Reason.NEW_PROMPT, lost
    return Reason.NOT_CHECKPOINTED, lost
