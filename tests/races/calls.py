"""The device calls that a scheduler makes, as plain data in the order that it makes them."""

from typing import NamedTuple


class Record(NamedTuple):
    stream: str
    event: int


class Wait(NamedTuple):
    stream: str
    event: int


class HostWait(NamedTuple):
    """The host blocks, so every later call starts after `event`."""

    event: int


class WriteTable(NamedTuple):
    stream: str
    slots: dict
    """By cell: ("live", row), or ("offer", row, column) for a verify's snapshot."""


class Copy(NamedTuple):
    stream: str
    sources: list
    """A negative source clears its destination."""
    destinations: list


class Snapshot(NamedTuple):
    slot: int
    depth: int
    cell: tuple | None = None


class Row(NamedTuple):
    rid: str
    cell: tuple
    slot: int
    """What the host last wrote to `cell`. The device finds whatever is there when it looks."""
    start: int
    end: int
    snapshots: tuple[Snapshot, ...] = ()


class LookUp(NamedTuple):
    """A forward's reads of the tables, which are all that SGLang's barrier waits for."""

    stream: str
    rows: list


class Forward(NamedTuple):
    stream: str
    rows: list
