"""How separate pools divide the device between KV and states, where the operator names no size.

SGLang gives the states nearly half, since each of its requests needs up to five slots. Ours need
one, and a conversation hits with one checkpoint, so most of that room serves better as KV.
"""

from typing import NamedTuple

from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.launch.limits import LEAST_SLOTS

# The KV for each slot, between what chats and what coding agents do best with. With a host tier,
# whose pools follow the device's, agents miss the KV less.
_TOKENS_PER_SLOT, _WITH_A_HOST = 20480, 16384
_SLOTS_PER_FULL_CONTEXT = 4
_SLOTS_PER_RUNNING = 1.25
_FEWEST_SLOTS = 24
"""In a smaller pool, a few running requests and their saves would leave no checkpoint."""


class Split(NamedTuple):
    slots: int
    running: int
    """The most requests that may run at once."""


def names_no_size(args: Arguments) -> bool:
    """Whether the operator's own `args` leave the sizes of separate pools open."""
    sizes = args.max_mamba_cache_size, args.mamba_full_memory_ratio, args.max_total_tokens
    return not args.enable_unified_memory and sizes == (None, None, None)


def tokens_per_slot(context_length: int, has_host: bool) -> int:
    """The KV to keep for each slot. A short --context-length tells of short conversations."""
    usual = _WITH_A_HOST if has_host else _TOKENS_PER_SLOT
    return max(1, min(usual, context_length // _SLOTS_PER_FULL_CONTEXT))


def choose(
    stock: Split, kv_slots: float, wanted_slots: float, asked: int | None, speculates: bool
) -> Split:
    """Divide the memory that stock divides into `stock.slots` and KV as large as `kv_slots`.

    Each slot is to have KV as large as `wanted_slots`. `asked` is --max-running-requests.
    """
    slots = int((stock.slots + kv_slots) / (1 + wanted_slots))
    least = max(int(stock.running * _SLOTS_PER_RUNNING) + 1, _FEWEST_SLOTS)
    slots = min(max(slots, least), max(stock.slots, LEAST_SLOTS))
    if speculates:  # A further row would take a state for each draft, in use or not.
        return Split(slots, max(stock.running, 1))
    running = min(asked, int(slots / _SLOTS_PER_RUNNING)) if asked else slots // 2
    return Split(slots, max(running, stock.running, 1))
