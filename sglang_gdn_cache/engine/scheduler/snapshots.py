"""The snapshots that the scheduler orders from a prefill, which `hooks/layers.py` takes.

The scheduler and the model share a thread, so a step's order is left here for its forward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sglang_gdn_cache.core import StateError
from sglang_gdn_cache.kernels.snapshot_table import Table


@dataclass
class Work:
    """What each layer of a forward is to do."""

    table: Table
    scan_options: dict[str, Tensor | int | None] = field(default_factory=dict)
    """Arguments of the scan, in place of SGLang's."""
    layers: set[int] = field(default_factory=set)
    """The layers that have run it, or have been captured with it."""


@dataclass
class Order:
    """The snapshots that the scheduler wants from one forward."""

    lengths: list[int]
    """The tokens of each row."""
    ends: list[tuple[int, int]]
    """For each snapshot, its row and the tokens of that row that it is to have seen."""
    slots: Tensor
    work: Work | None = None
    windows: int = 0
    """How many of the windows outside the linear layers have been taken."""

    def check(self, lengths: Sequence[int]) -> None:
        """Raise StateError unless the forward has our rows, which data parallelism may pad."""
        if list(lengths[: len(self.lengths)]) != self.lengths:
            raise StateError(f"a prefill of {self.lengths} tokens ran as one of {lengths}")


order: Order | None = None


def place(new: Order) -> None:
    global order
    order = new


def collect(layers: int, windows: int = 0) -> None:
    """End the step's order. Raises StateError unless each layer and other window has met it."""
    global order
    met, order = order, None
    if met is None:
        return
    if (done := len(met.work.layers) if met.work else 0) != layers:
        raise StateError(
            f"{done} of {layers} layers took a prefill's snapshots: this model or "
            "mode does not run SGLang's GDN back end as expected"
        )
    if met.windows != windows:
        raise StateError(
            f"{met.windows} of the {windows} windows of the per-layer embeddings went into a "
            "prefill's snapshots: this mode does not run them as expected"
        )
