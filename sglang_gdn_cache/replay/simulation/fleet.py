"""Several replicas behind a router that knows, with no delay, what each of them holds."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey

from sglang_gdn_cache.replay.results import Sent
from sglang_gdn_cache.replay.search.contestants import Router
from sglang_gdn_cache.replay.simulation.loads import Load
from sglang_gdn_cache.replay.simulation.server import StockServer

# The defaults of the cache-aware policy of SGLang's router: the share of a prompt that a replica
# must hold, and how far above the mean its requests may be, as a ratio and as a number.
_LEAST_SHARE = 0.3
_SPILL_RATIO, _SPILL_REQUESTS = 1.5, 4


class Fleet:
    def __init__(self, load: Load, servers: Sequence[StockServer], router: Router) -> None:
        self._load, self._servers, self._router = load, servers, router
        self._turns = deque(range(len(servers)))
        """The replica that has waited longest for a request is first."""

    def submit(self, sent: Sent) -> None:
        sent.replica = self._turns[0] if self._router is Router.ROUND_ROBIN else self._choose(sent)
        self._turns.remove(sent.replica)
        self._turns.append(sent.replica)
        self._servers[sent.replica].submit(sent)

    def admit(self) -> None:
        for server in self._servers:
            server.admit()

    def decode(self, number: int) -> None:
        self._servers[self._load.sent[number].replica].decode(number)

    def _choose(self, sent: Sent) -> int:
        key = RadixKey(self._load.prompt(sent)[:-1])
        held = _restorable if self._router is Router.CHECKPOINTS else _cached
        depths = [held(server.cache, key) for server in self._servers]
        loads = [server.requests() for server in self._servers]
        best = min(self._turns, key=lambda each: (-depths[each], loads[each]))
        mean = sum(loads) / len(loads)
        limit = max(mean * _SPILL_RATIO, mean + max(_SPILL_REQUESTS, 2 * math.sqrt(mean)))
        if depths[best] >= _LEAST_SHARE * sent.prompt_len and loads[best] <= limit:
            return best
        return min(self._turns, key=loads.__getitem__)


def _cached(cache: Any, key: RadixKey) -> int:
    return _match(cache, key)[0]


def _restorable(cache: Any, key: RadixKey) -> int:
    depth, node = _match(cache, key)
    path = cache.tree_core.collect_path_info([node])[0] if depth else ()
    ends = (each.path_end for each in path if each.node_id in cache.manager.catalog.entries)
    return max((end for end in ends if end <= depth), default=0)


def _match(cache: Any, key: RadixKey) -> tuple[int, int]:
    """How far the KV of either tier goes, and into which node. It leaves no trace on the tree."""
    if cache.cache_controller is None:
        return tuple(cache.tree_core.match_full_device_prefix(key)[:2])
    key = key.page_aligned(cache.page_size)
    spans = cache.tree_core._walk_span(key, len(key))
    return max(((start + length, node.id) for node, start, length in spans), default=(0, 0))
