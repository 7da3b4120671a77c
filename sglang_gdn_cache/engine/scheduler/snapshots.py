"""Takes a prefill's snapshots inside SGLang's gated-delta-net layers.

The scheduler and the model share a thread, so a step's order is left here for its forward.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from sglang_gdn_cache.core.slots import StateError
from sglang_gdn_cache.engine.seams.shapes import ForwardBatch, GdnBackend, LinearLayer
from sglang_gdn_cache.kernels.segments import Segment, Segments

Scanned = tuple[Tensor, object, object]


@dataclass
class Order:
    lengths: list[int]
    """The tokens of each row."""
    ends: list[tuple[int, int]]
    """For each snapshot, its row and the tokens of that row that it is to have seen."""
    slots: Tensor
    layers_done: int = 0
    segments: Segments | None = None
    pool: Tensor | None = None
    """The SSM states of the layer that is running."""


order: Order | None = None


def place(new: Order) -> None:
    global order
    order = new


def collect(layers: int) -> None:
    """End the step's order. Raises StateError unless each of the model's layers has met it."""
    global order
    met, order = order, None
    if met is not None and met.layers_done != layers:
        raise StateError(
            f"{met.layers_done} of {layers} layers took a prefill's snapshots: this model or "
            "mode does not run SGLang's GDN back end as expected"
        )


def before_conv(
    backend: GdnBackend, layer: LinearLayer, forward_batch: ForwardBatch, mixed_qkv: Tensor
) -> None:
    if order is None or backend.is_draft_worker:
        return
    if order.segments is None:
        # Data parallelism may pad a batch with further rows.
        lengths = list(forward_batch.extend_seq_lens_cpu)
        if lengths[: len(order.lengths)] != order.lengths:
            raise StateError(f"a prefill of {order.lengths} tokens ran as one of {lengths}")
        order.segments = Segments(lengths, order.ends, order.slots)
    state = backend.state_layer_cache(layer.layer_id)
    live = backend.forward_metadata.mamba_cache_indices
    order.segments.save_windows(state.conv[0], live, mixed_qkv)
    order.pool = state.temporal


def scan(extend: Callable[..., Scanned], **kwargs: Tensor) -> Scanned:
    if order is None or order.segments is None or order.pool is None:
        return extend(**kwargs)
    # Under unified memory these may be packed copies of the live slots, and not the pool.
    states, live = kwargs["ssm_states"], kwargs["cache_indices"]

    def kernel(inputs: Sequence[Tensor], slots: Tensor, segment: Segment) -> Tensor:
        return extend(
            *inputs,
            ssm_states=states,
            cache_indices=slots,
            query_start_loc=segment.starts,
            chunk_indices=segment.chunk_indices,
            chunk_offsets=segment.chunk_offsets,
        )[0]

    inputs = [kwargs[name] for name in ("q", "k", "v", "g", "beta")]
    output = order.segments.scan(kernel, inputs, states, live, order.pool)
    order.pool, order.layers_done = None, order.layers_done + 1
    return output, None, None


# A patched SGLang makes the two calls above itself. On a stock one, these wrappers make them.


def forward_extend(
    original: Callable[..., Tensor],
    backend: GdnBackend,
    layer: LinearLayer,
    forward_batch: ForwardBatch,
    mixed_qkv: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    before_conv(backend, layer, forward_batch, mixed_qkv)
    return original(backend, layer, forward_batch, mixed_qkv, *args, **kwargs)


def dispatch_extend(
    original: Callable[..., Scanned], dispatcher: object, *args: Tensor, **kwargs: Tensor
) -> Scanned:
    return scan(functools.partial(original, dispatcher, *args), **kwargs)
