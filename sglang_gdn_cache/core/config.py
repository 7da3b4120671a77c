"""The settings of the core, which come from the cache's options and from SGLang's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Distances:
    """The lengths, in tokens, by which checkpoints are placed."""

    page: int = 1
    snapshot_interval: int = 64
    tail_tokens: int = 16
    """How much of a prompt's end the next turn may rewrite, where no marker tells."""
    worthwhile_tokens: int = 128
    """The prefill that a checkpoint must save to be worth a wait, or a cut."""
    chunk_tokens: int = 512
    """The least distance from the previous checkpoint to one at a chunk's end."""
    reply_interval: int = 256
    """A decoding request keeps its state at the latest multiple of this."""


@dataclass(frozen=True)
class Config(Distances):
    """Every rank of a server must have the same values."""

    cuts: bool = False
    """Whether the model's layers take snapshots on a grid only, so that prefills are cut."""
    eviction: str = "learned"
    """The name of a policy in `eviction.POLICIES`."""
    max_waits: int = 3
    """How many prefills of a shared prefix a request may wait for."""
    draft_tokens: int = 0
    """The most tokens that a verify accepts; 0 without speculation."""
    max_hold: float = 0.0
    """The seconds after its arrival for which a request may be held back; 0 holds no one."""
    max_queued: int | None = None
    """The length of the queue at which SGLang turns requests away."""
    restorable_blocks: bool = False
    """Whether KV events announce only the blocks that lead to a checkpoint."""
    guesses: bool = False
    """Whether a chat's next turn may be computed ahead of time."""
