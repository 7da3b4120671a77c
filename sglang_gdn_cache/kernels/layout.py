"""The byte layout of a state pool. Restore copies bytes, so only this module sees dtypes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

CLEAR = -1
"""The source of a row that starts cold: its destination gets the state of no tokens."""

Reset = Callable[[torch.Tensor], object]
"""A pool's own way to give the slots with these ids the state of no tokens."""


@dataclass(frozen=True)
class Layout:
    """A pool's tensors, each seen as bytes shaped (slot, run, byte). A run is contiguous."""

    views: tuple[torch.Tensor, ...]
    slots: int
    device: torch.device
    blanks: tuple[torch.Tensor | None, ...]
    """For each view, the (run, byte) of a cold slot, or None if they are all zero."""

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], reset: Reset | None = None) -> "Layout":
        """Describe tensors shaped (layer, slot, ...). Raises ValueError for an unusable layout.

        With `reset`, a cold slot holds what that writes, and slot 0 is overwritten to find out.
        """
        views = tuple(_byte_view(tensor) for tensor in tensors if tensor.numel())
        if not views:
            raise ValueError("the pool has no state to restore: all of its tensors are empty")
        devices = {view.device for view in views}
        if len(devices) > 1:
            names = sorted(map(str, devices))
            raise ValueError(f"state tensors must share one device, but they are on {names}")
        slots = {len(view) for view in views}
        if len(slots) > 1:
            raise ValueError(
                f"state tensors must be shaped (layer, slot, ...) with one number of slots, "
                f"but they have {sorted(slots)}"
            )
        blanks = (None,) * len(views) if reset is None else _blanks(views, reset)
        return cls(views, slots.pop(), devices.pop(), blanks)

    @property
    def slot_bytes(self) -> int:
        return sum(view[0].numel() for view in self.views)


@torch.inference_mode()
def _blanks(views: Sequence[torch.Tensor], reset: Reset) -> tuple[torch.Tensor | None, ...]:
    for view in views:
        view[0].zero_()
    reset(torch.zeros(1, dtype=torch.int64, device=views[0].device))
    return tuple(view[0].clone() if view[0].any() else None for view in views)


def _byte_view(tensor: torch.Tensor) -> torch.Tensor:
    name = f"the state tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
    if tensor.dim() < 2:
        raise ValueError(f"{name} is not shaped (layer, slot, ...)")
    if _extent(tensor) is None:
        raise ValueError(f"{name} overlaps itself, so writing one slot could change another")
    run = tensor[0, 0].numel()
    if _extent(tensor[0, 0]) != run:
        raise ValueError(
            f"{name} has gaps inside one layer's state; restore allows any order of the inner "
            "dimensions, but gaps only between layers and between slots"
        )
    layers, slots = tensor.shape[:2]
    if tensor.stride(0) == run:
        layers, run = 1, layers * run
    runs = tensor.as_strided((slots, layers, run), (tensor.stride(1), tensor.stride(0), 1))
    return runs.view(torch.uint8)


def _extent(tensor: torch.Tensor) -> int | None:
    """Return the span of a tensor in elements, or None if its dimensions may overlap."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < extent:
                return None
            extent += stride * (size - 1)
    return extent
