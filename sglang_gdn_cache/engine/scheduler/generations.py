"""Keeps requests apart from what earlier weights left in a tree that could not be flushed.

A request that runs across a weight update holds its old KV in the tree, and an insert of the same
tokens would adopt that KV. So later requests get a namespace of their own, until the next flush.
"""

from weakref import WeakKeyDictionary

from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.radix_cache import RadixKey

from sglang_gdn_cache.engine.scheduler.requests import Requests, record_of
from sglang_gdn_cache.engine.seams import writes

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
        self._entered: WeakKeyDictionary[Req, tuple[int, str | None]] = WeakKeyDictionary()
        """For each request, its latest epoch and the `extra_key` that it came with."""

    def begin(self, number: int) -> None:
        self.number, self.is_used = number, False
        self._epoch += 1

    @writes(RadixKey, "extra_key")
    def enter(self, req: Req, key: RadixKey) -> None:
        """Put a waiting request, and the `key` that it is about to match, in this generation."""
        epoch, own = self._entered.get(req, (None, req.extra_key))
        if epoch == self._epoch or record_of(req) in self._requests.running:
            return
        self.is_used = True
        self._entered[req] = self._epoch, own
        # A client's key that looks like a tag is tagged too, so it cannot name a later generation.
        if self.number or (own or "").startswith(_TAG):
            own = f"{_TAG}{self.number}:{own or ''}"  # SGLang reads an adapter's id from the end.
        req.extra_key = key.extra_key = own
        self._requests.renew(req)
