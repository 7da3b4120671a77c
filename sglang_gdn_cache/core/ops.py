"""What must happen to a row's slot before its forward."""

from enum import Enum, auto
from typing import NamedTuple

from sglang_gdn_cache.core.slots import Slot, StateError


class Action(Enum):
    CONTINUE = auto()
    RESTORE = auto()
    START_COLD = auto()


class Op(NamedTuple):
    action: Action
    row: int
    """The request's row in the table that maps requests to slots."""
    live: Slot
    source: Slot | None = None
    previous_writer: int = 0
    """The last step that may write a cold `live` slot on behalf of an earlier owner."""


def op_for(row: int, live: Slot, source: Slot | None, depth: int | None) -> Op:
    """The op for a forward that starts at `depth`.

    Raises StateError unless the row will start from the state at exactly that depth.
    """
    if live.warm and live.depth == depth:
        return Op(Action.CONTINUE, row, live)
    if not live.warm and source is not None and source.warm and source.depth == depth:
        return Op(Action.RESTORE, row, live, source, live.writer)
    if not live.warm and source is None and depth == 0:
        return Op(Action.START_COLD, row, live, None, live.writer)
    raise StateError(f"no state for a forward from depth {depth}: {live=}, {source=}")
