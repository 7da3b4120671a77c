"""A plugin that spoils every restore or snapshot, in the way that a file names at that moment."""

import os
from collections import defaultdict
from pathlib import Path

SWITCH = "GDN_TEST_FAULT_FILE"


def register():
    from sglang_gdn_cache.kernels import CLEAR, Restorer
    from sglang_gdn_cache.kernels.segments import Segments

    build, restore = Restorer.__init__, Restorer.__call__

    def remember_tensors(self, tensors):
        self.tensors = list(tensors)
        build(self, tensors)

    def spoil(self, sources, destinations):
        fault = Path(os.environ[SWITCH]).read_text()
        # Clearing goes on as usual, so that only hits suffer.
        hits = destinations[sources != CLEAR]
        layers = defaultdict(lambda: slice(0))
        layers |= {"restore skipped": slice(None), "one layer left out": slice(1, 2)}
        before = [tensor[layers[fault], hits].clone() for tensor in self.tensors]
        restore(self, sources, destinations)
        for tensor, old in zip(self.tensors, before, strict=True):
            tensor[layers[fault], hits] = old

    def misplace(self, lengths, ends, slots):
        early = Path(os.environ[SWITCH]).read_text() == "segment one token short"
        divide(self, lengths, [(row, tokens - early) for row, tokens in ends], slots)

    divide, Segments.__init__ = Segments.__init__, misplace
    Restorer.__init__, Restorer.__call__ = remember_tensors, spoil
