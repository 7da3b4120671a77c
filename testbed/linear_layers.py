"""A few gated-delta-net layers on SGLang's own back end, with no model or scheduler around them.

On a CPU the caller says what a launch does: it may count it, or run it in Triton's interpreter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, count
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.kernels.ops.attention.triton_gdn_fused_proj import fused_qkv_split_gdn_prefill
from sglang.kernels.ops.mamba import causal_conv1d_triton
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.kernels import gdn_flashinfer
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_context
from torch import Tensor

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.hooks import layers as layer_hooks
from sglang_gdn_cache.engine.scheduler import snapshots

CHUNK, TAPS, MOST_ROWS = 64, 3, 8
FIRST_SPARE_SLOT = 1 + MOST_ROWS
"""Row `i` runs in slot `1 + i`, and snapshot `i` goes to slot `FIRST_SPARE_SLOT + i`."""

Ends = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Setup:
    kernel: str = "triton"
    layers: int = 1
    key_heads: int = 1
    value_heads: int = 2
    width: int = 16
    slots: int = 20
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    unified: bool = False
    """Whether a slot's layers lie together, as in unified memory."""
    deterministic: bool = False
    device: str = "cpu"


class Layers:
    """Weights, pools and inputs are drawn from a fixed seed. The gates forget slowly."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self._random = setup, torch.Generator().manual_seed(0)
        heads, width = setup.value_heads, setup.width
        self.channels = (2 * setup.key_heads + heads) * width
        self.windows = self._pool(setup.dtype, self.channels, TAPS)
        self.states = self._pool(setup.state_dtype, heads, width, width).mul_(0.1)
        self._layers = [
            RadixLinearAttention(
                *(i, setup.key_heads, setup.key_heads, heads, width, width, width),
                conv_weights=self._drawn(setup.dtype, self.channels, TAPS + 1),
                A_log=torch.full((heads,), -5.0, device=setup.device),
                dt_bias=torch.zeros(heads, device=setup.device),
            )
            for i in range(setup.layers)
        ]
        self.backend = self._backend()

    def inputs(self, tokens: int) -> list[Tensor]:
        """The input of the conv, and those of the two gates."""
        widths = self.channels, self.setup.value_heads, self.setup.value_heads
        return [self._drawn(self.setup.dtype, tokens, width) for width in widths]

    def batch(self, lengths: Sequence[int], tracked: Mapping[int, int] | None = None) -> Any:
        """Every row continues a prefix. Those of `tracked` take SGLang's own snapshot, so deep."""
        rows, prefixes = range(len(lengths)), [CHUNK] * len(lengths)
        tokens = self._ids([0] * sum(lengths))
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=len(lengths),
            **dict.fromkeys(("input_ids", "positions", "out_cache_loc"), tokens),
            req_pool_indices=self._ids(rows),
            seq_lens=self._ids(lengths) + CHUNK,
            seq_lens_sum=sum(lengths) + sum(prefixes),
            extend_seq_lens=self._ids(lengths).int(),
            extend_seq_lens_cpu=list(lengths),
            extend_prefix_lens=self._ids(prefixes).int(),
            extend_prefix_lens_cpu=prefixes,
            extend_start_loc=self._ids([0, *accumulate(lengths)][:-1]).int(),
        )
        if tracked:
            slots = dict(zip(tracked, count(FIRST_SPARE_SLOT)))
            batch.mamba_track_indices = self._ids([slots.get(row, 0) for row in rows])
            batch.mamba_prefill_track_mask_cpu = [row in tracked for row in rows]
            batch.mamba_track_seqlens_cpu = [CHUNK + tracked.get(row, 0) + 1 for row in rows]
            batch.mamba_track_mask = self._ids(batch.mamba_prefill_track_mask_cpu).bool()
            batch.mamba_track_seqlens = self._ids(batch.mamba_track_seqlens_cpu)
        return batch

    @contextmanager
    def saving(self, lengths: Sequence[int], ends: Ends) -> Iterator[None]:
        """Order these snapshots from the forward inside, as the scheduler would."""
        if ends:
            slots = torch.arange(len(ends), device=self.setup.device) + FIRST_SPARE_SLOT
            snapshots.place(snapshots.Order(list(lengths), list(ends), slots))
        yield
        snapshots.collect(self.setup.layers)

    def run(self, batch: ForwardBatch, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each layer's output, once the back end has its metadata for `batch`."""
        x, a, b = inputs
        return [
            self.backend.forward_extend(layer=layer, forward_batch=batch, mixed_qkv=x, a=a, b=b)
            for layer in self._layers
        ]

    def _drawn(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.setup.device, dtype)

    def _ids(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.setup.device)

    def _pool(self, dtype: torch.dtype, *shape: int) -> Tensor:
        setup = self.setup
        if setup.unified:
            return self._drawn(dtype, setup.slots, setup.layers + 1, *shape).transpose(0, 1)[1:]
        return self._drawn(dtype, setup.layers, setup.slots, *shape)

    def _backend(self) -> Any:
        """Its constructor needs a model runner, so it is given what that would set."""
        triton, prefill = LinearAttnKernelBackend("triton"), self.setup.kernel
        same_ids = SimpleNamespace(ids=lambda ids: ids)
        pools = [
            SimpleNamespace(conv=[windows], temporal=states)
            for windows, states in zip(self.windows, self.states, strict=True)
        ]
        backend = object.__new__(gdn_backend.GDNAttnBackend)
        vars(backend).update(
            device=self.setup.device,
            topk=0,
            is_draft_worker=False,
            enable_mis=False,
            mis_metadata=None,
            kernel_dispatcher=gdn_backend.GDNKernelDispatcher(
                triton, LinearAttnKernelBackend(prefill), triton
            ),
            req_to_token_pool=SimpleNamespace(get_mamba_indices=lambda rows: rows.int() + 1),
            _request_source_needs=lambda: (False, False, False),
            state_layer_cache=pools.__getitem__,
            conv_states_shape=self.windows.shape,
            prefill_graph_max_seqs=MOST_ROWS,
            _state_ids=same_ids,
            _request_ids=same_ids,
            _mamba_chunk_size=CHUNK,
            _use_strided_target_verify_qkv=False,
            _prefill_kernels_follow_slot_pitch=lambda _: True,
        )
        return backend


@contextmanager
def linear_layers(setup: Setup, flashinfer: Callable[..., Any] | None = None) -> Iterator[Layers]:
    """On a CPU, `flashinfer` takes the place of FlashInfer's own scan, under SGLang's wrapper."""
    seams.install()
    arguments = {
        "mamba_radix_cache_strategy": "extra_buffer",
        "uses_mamba_radix_cache": True,
        "_mamba_cache_chunk_size": CHUNK,
        "enable_deterministic_inference": setup.deterministic,
    }
    exact = mock.patch.object(gdn_backend, "is_batch_invariant_mode_enabled")
    with ExitStack() as stack:
        stack.enter_context(get_context().override_server_args(**arguments))
        stack.enter_context(exact).return_value = setup.deterministic
        stack.enter_context(mock.patch.object(snapshots, "order", None))
        stack.enter_context(mock.patch.object(layer_hooks, "_graphs", {}))
        if setup.device != "cpu":
            yield Layers(setup)
            return
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        # SGLang imports this kernel, and chooses that one, only on a GPU.
        split = {"fused_qkv_split_gdn_prefill": fused_qkv_split_gdn_prefill}
        stack.enter_context(mock.patch.dict(vars(gdn_backend), split))
        conv = causal_conv1d_triton._CAUSAL_CONV1D_OP
        stack.enter_context(mock.patch.object(conv, "_forward_method", conv.forward_triton))
        with (
            mock.patch.object(gdn_backend, "is_cuda", lambda: True),
            mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)),
            mock.patch.object(gdn_flashinfer, "_get_flashinfer_gdn_kernels") as kernels,
        ):
            kernels.return_value = True, *[flashinfer] * 4
            layers = Layers(setup)
        yield layers
