"""What restore means, written for reading. Tests hold both fast paths to this."""

from collections.abc import Sequence

import torch

from sglang_gdn_cache.kernels import CLEAR


def restore_reference(
    tensors: Sequence[torch.Tensor], sources: Sequence[int], destinations: Sequence[int]
) -> None:
    """Give each destination slot its source's state, or zeros if the source is CLEAR."""
    for tensor in tensors:
        if tensor.numel():
            for source, destination in zip(sources, destinations, strict=True):
                tensor[:, destination] = 0 if source == CLEAR else tensor[:, source]
