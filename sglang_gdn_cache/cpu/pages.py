"""Stand-ins for the kernels with which unified memory hands out pages."""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.allocator.paged import alloc_decode_naive, alloc_extend_naive
from torch import Tensor


class _Kernel:
    """Takes the place of a Triton kernel, which is launched as `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self._function


def _for_extend(*arguments: Any) -> None:
    alloc_extend_naive(*arguments, "cpu")


def _for_decode(lengths: Tensor, last: Tensor, free: Tensor, out: Tensor, page: int) -> None:
    alloc_decode_naive(lengths, last, free, out, page, int(((lengths - 1) % page == 0).sum()))


KERNELS = {"alloc_extend_kernel": _Kernel(_for_extend), "alloc_decode_kernel": _Kernel(_for_decode)}
