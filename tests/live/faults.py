"""A plugin that spoils every restore, in the way that a file names at that moment."""

import os
from pathlib import Path

SWITCH = "GDN_TEST_FAULT_FILE"


def register():
    from sglang_gdn_cache.kernels import CLEAR, Restorer

    build, restore = Restorer.__init__, Restorer.__call__

    def remember_tensors(self, tensors):
        self.tensors = list(tensors)
        build(self, tensors)

    def spoil(self, sources, destinations):
        fault = Path(os.environ[SWITCH]).read_text()
        # Clearing goes on as usual, so that only hits suffer.
        hits = destinations[sources != CLEAR]
        layers = {"": slice(0), "restore skipped": slice(None), "one layer left out": slice(1, 2)}
        before = [tensor[layers[fault], hits].clone() for tensor in self.tensors]
        restore(self, sources, destinations)
        for tensor, old in zip(self.tensors, before, strict=True):
            tensor[layers[fault], hits] = old

    Restorer.__init__, Restorer.__call__ = remember_tensors, spoil
