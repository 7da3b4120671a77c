"""The public entry to restore, which checks its arguments and picks the device's copy."""

from collections.abc import Sequence

import torch

from .layout import CLEAR, Layout, Reset
from .torch_copy import TorchCopy
from .triton_copy import TritonCopy


class Restorer:
    """Copies or clears whole slots of a state pool, for every layer and tensor at once.

    `tensors` are shaped (layer, slot, ...), in any dtypes, and must not move afterwards. There may
    be gaps between layers and between slots, as in unified memory, but one layer's state must be
    dense, in any order of dimensions. Empty tensors are skipped, and any other layout raises
    ValueError.

    A cleared slot holds zeros. If the pool's own `reset` is given, it holds what that writes, such
    as the end-of-text tokens that an n-gram starts from. Construction calls `reset` once, compiles
    the kernel and clears slot 0, which is SGLang's padding slot.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], reset: Reset | None = None) -> None:
        layout = Layout.of(tensors, reset)
        self.device = layout.device
        self.slot_bytes = layout.slot_bytes
        self._copy: TorchCopy | TritonCopy
        if self.device.type == "cpu":
            self._copy = TorchCopy(layout)
        elif self.device.type == "cuda":
            self._copy = TritonCopy(layout)
        else:
            raise ValueError(f"restore runs on CUDA and on the CPU, not on {self.device}")
        self._warm_up()

    def __call__(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        """Give slot `destinations[i]` the state of slot `sources[i]`, or clear it for CLEAR.

        Both are contiguous int64 vectors of physical slot ids on the pool's device. Rows run in any
        order: they may share a source, but a destination may appear nowhere else in the call, which
        is not checked. A slot outside the pool is a device-side assert on a GPU and an IndexError
        on a CPU.

        On a GPU this is one launch on the current stream, and never waits.
        """
        for name, ids in ("sources", sources), ("destinations", destinations):
            if ids.dtype != torch.int64 or ids.device != self.device:
                raise ValueError(
                    f"{name} must be int64 on {self.device}, not {ids.dtype} on {ids.device}"
                )
            if ids.dim() != 1 or not ids.is_contiguous():
                raise ValueError(
                    f"{name} must be a contiguous vector, "
                    f"not of shape {tuple(ids.shape)} and strides {ids.stride()}"
                )
        if len(sources) != len(destinations):
            raise ValueError(f"{len(sources)} sources for {len(destinations)} destinations")
        if len(sources):
            self._copy(sources, destinations)

    def _warm_up(self) -> None:
        self(*torch.tensor([[CLEAR], [0]], device=self.device))
        if self.device.type == "cuda":
            # Later calls come on other streams, which nothing else orders behind this one.
            torch.cuda.current_stream(self.device).synchronize()
