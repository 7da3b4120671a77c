"""What the DFLASH and DSPARK workers need on a CPU. Most of their kernels have torch forms."""

import functools
from typing import Any

import torch
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

from sglang_gdn_cache.cpu.install import _replace


@functools.cache
def allow_dspark() -> None:
    """Let DSPARK run on a CPU. SGLang checks it against a fixed list of devices."""
    resolve = speculative_hook._handle_dspark

    def as_on_a_gpu(server_args: Any) -> None:
        device = resolving_view(server_args).device
        declare_resolution(server_args, __name__, device="cuda")
        resolve(server_args)
        declare_resolution(server_args, __name__, device=device)

    _replace("arg_groups.speculative_hook", _handle_dspark=as_on_a_gpu)


def install() -> None:
    # The draft workers call `record_stream` on every device, and a CPU tensor rejects it.
    torch.Tensor.record_stream = lambda *_: None  # type: ignore[method-assign]
