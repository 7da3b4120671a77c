"""The wrapper that lets `fast_file` and `mooncake` store a state with more than two parts."""

from collections.abc import Callable

from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from torch import Tensor

from sglang_gdn_cache.engine.seams import uses, wraps

Spans = tuple[list[int], list[int]]


@wraps(MambaPoolHost, "get_page_buffer_meta")
@uses(MambaPoolHost, "_iter_page_tensors")
def spans_of(original: Callable[..., Spans], pool: MambaPoolHost, indices: Tensor) -> Spans:
    """Give the address and size of every part of each state, where SGLang refuses further parts."""
    if not pool.slot_state_buffers or pool.layout not in ("page_first", "page_first_direct"):
        return original(pool, indices)
    parts = [part for index in indices.tolist() for part in pool._iter_page_tensors(index)]
    return [part.data_ptr() for part in parts], [part.nbytes for part in parts]
