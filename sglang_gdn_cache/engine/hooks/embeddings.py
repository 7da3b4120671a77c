"""The wrappers that snapshot the state of Qwen4's per-layer embeddings (PLE).

Both of its parts are windows over a row's latest tokens: their ids, for the n-grams, and the inputs
of a dilated conv. SGLang runs this code eagerly even inside a prefill graph.
"""

from collections.abc import Callable
from typing import Protocol, cast

from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.mem_cache.ple_state_pool import NGRAM_PART, SHORT_CONV_PART
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend, get_kv_layers
from sglang.srt.models import qwen4_exp
from torch import Tensor

from sglang_gdn_cache.engine.hooks.layers import work_of
from sglang_gdn_cache.engine.scheduler import snapshots
from sglang_gdn_cache.engine.seams import wraps
from sglang_gdn_cache.kernels.snapshots import take_windows


class _Rows(Protocol):
    """The layout of a forward, as the embeddings see it."""

    @property
    def state_indices(self) -> Tensor: ...


@wraps(qwen4_exp, "_prepare_ple_batch")
def read_ngrams(
    original: Callable[..., _Rows | None],
    input_ids: Tensor,
    forward_batch: ForwardBatch,
    **kwargs: object,
) -> _Rows | None:
    """Save each snapshot's last token ids, once SGLang has waited for a load of the row's own."""
    batch = original(input_ids, forward_batch, **kwargs)
    if batch is not None and snapshots.order is not None:
        context = get_kv_layers().part_view(NGRAM_PART).context
        _take(forward_batch, batch, input_ids.reshape(-1, 1), context[:, None])
    return batch


@wraps(qwen4_exp.Qwen4ExpPLELayer, "_short_conv")
def convolve(
    original: Callable[..., Tensor],
    layer: qwen4_exp.Qwen4ExpPLELayer,
    x: Tensor,
    forward_batch: ForwardBatch,
    batch: _Rows,
) -> Tensor:
    """Save each snapshot's window, before the conv overwrites the row's own."""
    if snapshots.order is not None:
        part = get_kv_layers().read(layer.layer_id, SHORT_CONV_PART)
        _take(forward_batch, batch, x, part.view.layer_cache(part.view_layer_id))
    return original(layer, x, forward_batch, batch)


def _take(forward_batch: ForwardBatch, batch: _Rows, inputs: Tensor, windows: Tensor) -> None:
    backend = cast(HybridLinearAttnBackend, get_attn_backend()).linear_attn_backend
    order, work = snapshots.order, work_of(cast(GDNAttnBackend, backend), forward_batch)
    if order is not None and work is not None:
        take_windows(work.table, batch.state_indices, inputs, windows)
        order.windows += 1
