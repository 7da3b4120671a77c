"""Works out which prefixes the requests of a trace share, from their block ids.

Block ids say nothing of replies or of positions inside a block. The assumption, for every
contestant alike: a prompt that goes on from the last full block of an earlier one contains that
whole prompt, and its reply too if it is long enough. Otherwise prompts share whole blocks.
"""

from array import array
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sglang_gdn_cache.replay.traces.trace import Request

_ODD = np.uint64(0x9E3779B97F4A7C15)


class BlockRequest(NamedTuple):
    seconds: float
    prompt_len: int
    output_len: int
    prefixes: array


def prefix_ids(block_ids: list[int]) -> array:
    """Return an id for each prefix of the blocks, since a block's id may name only its content."""
    ids = np.fromiter(map(hash, block_ids), np.int64, len(block_ids)).view(np.uint64)
    for _ in range(2):
        ids = (ids + np.arange(1, len(ids) + 1, dtype=np.uint64)) * _ODD
        ids ^= ids >> np.uint64(29)
    return array("q", np.cumsum(ids).tobytes())


def link(records: list[BlockRequest], block_size: int, keep_replies: bool) -> list[Request]:
    """Find the source of each of `records`, which are in order of time."""
    trace: list[Request] = []
    owners: dict[int, int] = {}
    # By last full block: the requests that no later prompt has yet gone a full block beyond.
    open_ends: dict[int, list[int]] = {}
    passed: set[int] = set()
    for index, (seconds, prompt_len, output_len, prefixes) in enumerate(records):
        request = Request(seconds, prompt_len, output_len)
        known = bisect_left(prefixes, True, key=lambda prefix: prefix not in owners)
        if known:
            last = prefixes[known - 1]
            source = owners[last]
            shared = min(known * block_size, prompt_len, trace[source].prompt_len)
            if known < len(prefixes) or shared < prompt_len:
                for earlier in open_ends.get(last, ()):
                    contained = _contained(trace[earlier], prompt_len, keep_replies)
                    if contained > shared:
                        source, shared = earlier, contained
            request = replace(request, source=source, shared=shared)
        trace.append(request)

        owners.update(dict.fromkeys(prefixes[known:], index))
        full = min(prompt_len // block_size, len(prefixes))
        for prefix in prefixes[max(known - 1, 0) : max(full - 1, 0)]:
            passed.add(prefix)
            open_ends.pop(prefix, None)
        if full and prefixes[full - 1] not in passed:
            ends = open_ends.setdefault(prefixes[full - 1], [])
            ends[:] = [*ends[-7:], index]
    return trace


def _contained(earlier: Request, prompt_len: int, keep_replies: bool) -> int:
    whole = earlier.prompt_len + earlier.output_len
    if keep_replies and whole <= prompt_len:
        return whole
    return earlier.prompt_len if earlier.prompt_len <= prompt_len else 0
