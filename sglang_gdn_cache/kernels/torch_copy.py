"""Restore on a CPU."""

import torch

from .layout import CLEAR, Layout


class TorchCopy:
    """Copies slot to slot through views, so each byte is read once and written once."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @torch.inference_mode()
    def __call__(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        rows = list(zip(sources.tolist(), destinations.tolist(), strict=True))
        slots = range(self._layout.slots)
        for source, destination in rows:
            if destination not in slots or (source != CLEAR and source not in slots):
                raise IndexError(
                    f"cannot restore slot {source} into slot {destination}: "
                    f"the pool's slots are 0 to {slots[-1]}"
                )
        for view, blank in zip(self._layout.views, self._layout.blanks, strict=True):
            for source, destination in rows:
                if source != CLEAR:
                    view[destination].copy_(view[source])
                elif blank is None:
                    view[destination].zero_()
                else:
                    view[destination].copy_(blank)
