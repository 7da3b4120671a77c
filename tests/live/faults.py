"""A plugin that spoils the cache in the way that a file names at that moment."""

import os
import time
from pathlib import Path

from sglang_gdn_cache.harness.reference import TOLERANCE
from testbed.probes import plugin_env

SWITCH = "GDN_TEST_FAULT_FILE"

WRONG_ANSWER = rf"assert .* <=? {TOLERANCE}"
"""Matches the failure of a test's judgement of logprobs, and none of its other assertions."""


def switch_in(folder, plugin=__name__, function="register"):
    """The file that names the fault, and the environment in which a server obeys it."""
    switch = folder / "fault"
    switch.write_text("")
    env = plugin_env(folder, f"{plugin}:{function}")
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    return switch, env | {SWITCH: str(switch)}


def register():
    _spoil_states()
    _spoil_books()


def _spoil_books():
    from sglang_gdn_cache.core import Boundaries, Manager
    from sglang_gdn_cache.engine.frontend.markers import Markers
    from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator

    def plant(fault, owner, name, faulty):
        sound = getattr(owner, name)
        is_on = lambda: Path(os.environ[SWITCH]).read_text() == fault  # noqa: E731
        setattr(owner, name, lambda *arguments: (faulty if is_on() else sound)(*arguments))

    take = PoolAllocator.take
    plant("messages not found", Markers, "find", lambda *_: Boundaries())
    plant("slot leaked", PoolAllocator, "take", lambda self: take(self) and take(self))
    chunk_end = Manager.end_of_chunk
    plant("guesses slowed", Manager, "end_of_chunk", lambda *a: time.sleep(0.3) or chunk_end(*a))


def _spoil_states():
    from sglang_gdn_cache.engine.scheduler import bindings
    from sglang_gdn_cache.kernels import CLEAR, Restorer
    from sglang_gdn_cache.kernels.snapshot_table import Grid

    build, restore = Restorer.__init__, Restorer.__call__

    def remember_tensors(self, tensors, reset):
        self.tensors = list(tensors)
        build(self, tensors, reset)

    def spoil(self, sources, destinations):
        fault = Path(os.environ[SWITCH]).read_text()
        layers = {"restore skipped": slice(None), "one layer left out": slice(1, 2)}
        layers["windows left out"] = slice(None)
        if fault not in layers:
            restore(self, sources, destinations)
            return
        # Clearing goes on as usual, so that only hits suffer.
        hits = destinations[sources != CLEAR]
        tensors = self.tensors[:-1] if fault == "windows left out" else self.tensors
        before = [tensor[layers[fault], hits].clone() for tensor in tensors]
        restore(self, sources, destinations)
        for tensor, old in zip(tensors, before, strict=True):
            tensor[layers[fault], hits] = old

    def misplace(self, lengths, ends):
        early = Path(os.environ[SWITCH]).read_text() == "snapshot one token short"
        return describe(self, lengths, [(row, tokens - early) for row, tokens in ends])

    def mistrack(batch, wanted):
        # SGLang takes a length on its grid to mean the state at the end of the forward.
        late = Path(os.environ[SWITCH]).read_text() == "snapshot of the forward's end"
        track(batch, {row: (depth - late, slot) for row, (depth, slot) in wanted.items()})

    track, bindings.track_states = bindings.track_states, mistrack
    describe, Grid.entries = Grid.entries, misplace
    Restorer.__init__, Restorer.__call__ = remember_tensors, spoil
