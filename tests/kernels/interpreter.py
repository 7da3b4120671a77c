"""What SGLang's scan kernels need to run in Triton's interpreter."""

import contextlib
import sys
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


def adapt_fla_kernels():
    torch.cpu.device = contextlib.nullcontext
    Autotuner._bench = lambda *_, **__: [0, 0, 0]
    # The conv combines a mask with a Python bool, which the interpreter makes an integer.
    load = InterpreterBuilder.create_masked_load
    InterpreterBuilder.create_masked_load = lambda self, at, mask, *rest: load(
        self, at, TensorHandle(mask.data.astype(bool), tl.int1), *rest
    )
    # Compiled, a loop's index is a tensor.
    chunk_delta_h.range = lambda *bounds: (tl.full((), i, tl.int32) for i in range(*bounds))
    # The interpreter patches `tl.exp`, but not an alias taken at import.
    for name, module in list(sys.modules.items()):
        if ".attention.fla." in name:
            for alias in {"exp", "exp2", "log"} & vars(module).keys():
                setattr(module, alias, lambda x, alias=alias: getattr(tl, alias)(x))
            if "libdevice" in vars(module):  # It has no CPU form.
                module.libdevice = tl


def compute_in_bfloat16():
    """Make the interpreter compute in bf16, which it would otherwise treat as integers."""
    builder = InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def wide(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(x):
        rounded = torch.tensor(x.data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op(self, a, b, op):
        result = binary(self, wide(a), wide(b), op)
        return (
            narrow(result)
            if a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
            else result
        )

    builder.binary_op = binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest)
    builder.cast_impl = lambda self, x, to: (
        narrow(wide(x)) if to.scalar == tl.bfloat16 else cast(self, wide(x), to)
    )


def capture(function):
    """Stand in for a CUDA graph's capture of `function`, and return the replay.

    The replay repeats the launches and torch operations on the same tensors, and runs none of the
    function's Python.
    """
    steps, run = [], InterpretedFunction.run

    def launch(kernel, *args, **options):
        steps.append(lambda: run(kernel, *args, **options))
        with _disable_current_modes():
            steps[-1]()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, kinds, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            assert operation is not torch.ops.aten._local_scalar_dense.default, "a host read"

            def again():
                for old, new in zip(
                    *map(tree_leaves, (result, operation(*args, **kwargs or {}))), strict=True
                ):
                    old.copy_(new)

            if not (operation.is_view or "empty" in operation.__name__):
                steps.append(again)
            return result

    with mock.patch.object(InterpretedFunction, "run", launch), Recorder():
        function()
    return lambda: [step() for step in steps]
