"""The blocks that lie on the way to a checkpoint, as the checkpoints come and go."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from sglang_gdn_cache.core.prefix import common_length
from sglang_gdn_cache.core.slots import Node


@dataclass(eq=False, slots=True)
class _Run:
    blocks: array
    parent: _Run | None = None
    children: dict[int, _Run] = field(default_factory=dict)
    """The runs below this one, by their first block."""
    checkpoints: int = 0


class Coverage:
    """A radix tree of block hashes, which takes eight bytes for each."""

    def __init__(self) -> None:
        self._root = _Run(array("q"))
        self._ends: dict[Node, _Run] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._ends

    def add(self, node: Node, above: Node | None, blocks: Sequence[int]) -> int:
        """Cover the `blocks` from the checkpoint `above`, or the root, down to that of `node`.

        Returns how many of them were covered already.
        """
        run, rest = self._root if above is None else self._ends[above], array("q", blocks)
        while rest and (child := run.children.get(rest[0])) is not None:
            shared = common_length(child.blocks, rest, 1)
            run = child if shared == len(child.blocks) else _split(run, child, shared)
            rest = rest[shared:]
        if rest:
            run = run.children.setdefault(rest[0], _Run(rest, run))
        run.checkpoints += 1
        self._ends[node] = run
        return len(blocks) - len(rest)

    def remove(self, node: Node) -> list[int]:
        """Forget a checkpoint, and return the blocks that now lead to none, the deepest first."""
        run, bare = self._ends.pop(node), list[int]()
        run.checkpoints -= 1
        while run.parent is not None and not (run.checkpoints or run.children):
            bare += reversed(run.blocks)
            del run.parent.children[run.blocks[0]]
            run = run.parent
        return bare


def _split(parent: _Run, run: _Run, at: int) -> _Run:
    """Divide `run` before its block `at`, and return the upper part."""
    upper = parent.children[run.blocks[0]] = _Run(run.blocks[:at], parent, {run.blocks[at]: run})
    run.blocks, run.parent = run.blocks[at:], upper
    return upper
