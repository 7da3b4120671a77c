"""What SGLang's scan kernels need to run in Triton's interpreter."""

import contextlib
import sys

import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h
from triton.runtime.autotuner import Autotuner


def adapt_fla_kernels():
    torch.cpu.device = contextlib.nullcontext
    Autotuner._bench = lambda *_, **__: [0, 0, 0]
    # Compiled, a loop's index is a tensor.
    chunk_delta_h.range = lambda *bounds: (tl.full((), i, tl.int32) for i in range(*bounds))
    # The interpreter patches `tl.exp`, but not an alias taken at import.
    for name, module in list(sys.modules.items()):
        if ".attention.fla." in name:
            for alias in {"exp", "exp2", "log"} & vars(module).keys():
                setattr(module, alias, lambda x, alias=alias: getattr(tl, alias)(x))
            if "libdevice" in vars(module):  # It has no CPU form.
                module.libdevice = tl
