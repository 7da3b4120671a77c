"""Keeps requests apart from what earlier weights left in a tree that could not be flushed.

A request that runs across a weight update holds its old KV in the tree, and an insert of the same
tokens would adopt that KV. So later requests get a namespace of their own, until the next flush.
"""

from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams.shapes import Req
from sglang_gdn_cache.engine.seams.tier_shapes import NamespacedKey

_TAG = "gdn-weights-"


class Generations:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self.number = 0
        """How many earlier sets of weights may have left something in the tree."""
        self.is_used = False
        """Whether a request has been matched in this generation."""
        self._epoch = 0
        """Changes with `number`, but never repeats."""

    def begin(self, number: int) -> None:
        self.number, self.is_used = number, False
        self._epoch += 1

    def enter(self, req: Req, key: NamespacedKey) -> None:
        """Put a waiting request, and the `key` that it is about to match, in this generation."""
        epoch, own = getattr(req, "gdn_generation", (None, req.extra_key))
        if epoch == self._epoch or getattr(req, "gdn", None) in self._requests.running:
            return
        self.is_used = True
        vars(req)["gdn_generation"] = self._epoch, own
        # A client's key that looks like a tag is tagged too, so it cannot name a later generation.
        if self.number or (own or "").startswith(_TAG):
            own = f"{_TAG}{self.number}:{own or ''}"  # SGLang reads an adapter's id from the end.
        req.extra_key = key.extra_key = own
        self._requests.renew(req)
