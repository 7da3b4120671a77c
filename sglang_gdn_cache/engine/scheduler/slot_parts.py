"""What a slot holds, as its pool declares it."""

from dataclasses import dataclass
from typing import Self, cast

import torch
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.kv.state_storage import StateStorage
from torch import Tensor

from sglang_gdn_cache.kernels import snapshots


@dataclass(frozen=True)
class SlotParts:
    declared: MambaStateBufferInfo
    """All that SGLang counts as a checkpoint. Its host tier copies the same list."""
    windows: list[Tensor]
    """The parts that `hooks/embeddings.py` snapshots, each shaped (slot, channel, tap)."""

    @classmethod
    def of(cls, state: StateStorage) -> Self:
        (info,) = state.pool.get_device_pool_infos()
        windows: list[Tensor] = []
        if state.short_conv_pool is not None and state.short_conv_pool.enabled:
            windows += state.short_conv_pool.conv_state
        if state.ngram_pool is not None and state.ngram_pool.enabled:
            windows.append(state.ngram_pool.context[:, None])
        return cls(cast(MambaStateBufferInfo, info.buffer_info), windows)

    @property
    def tensors(self) -> list[Tensor]:
        """Every part, shaped (layer, slot, ...)."""
        extras = (part[None] for part in self.declared.extra_checkpoint_buffers)
        return [*self.declared.conv, self.declared.temporal, *extras]

    @property
    def has_unknown(self) -> bool:
        """Whether our snapshots miss a part, so that only SGLang's own can fill a slot."""
        return len(self.declared.extra_checkpoint_buffers) > len(self.windows)

    def warm_up_snapshots(self, dtype: torch.dtype) -> None:
        """Compile the snapshot kernels for activations of `dtype`."""
        snapshots.warm_up(self.declared.conv[0], self.declared.temporal, dtype)
        for window in self.windows:
            snapshots.warm_up_windows(window, dtype if window.is_floating_point() else window.dtype)
