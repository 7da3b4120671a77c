"""Private copies of a kernel's module, interpreted or compiled, with or without a fault."""

import importlib.util
import inspect
import re
import subprocess
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, interpreter

from sglang_gdn_cache.kernels import triton_copy

ARCHITECTURES = [80, 90, 100]


def load_variant(directory, *, interpret, fault=None, of=triton_copy):
    """Load a private copy of the kernel module `of`, interpreted or compiled, with any `fault`.

    Triton picks its interpreter as a kernel is defined, so `interpret` affects only this copy.
    """
    source = inspect.getsource(of)
    if fault:
        assert fault[0] in source, "the fault no longer applies to the kernel's source"
        source = source.replace(*fault)
    path = directory / "variant.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(f"{of.__package__}.variant", path)
    module = importlib.util.module_from_spec(spec)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        spec.loader.exec_module(module)
    return module


def interpret_launches(monkeypatch):
    """Send kernels that are already defined through the interpreter, for one test."""

    def launch(kernel, *args, **options):
        return interpreter.InterpretedFunction(kernel.fn).run(*args, **options)

    def call(kernel, *args, **options):
        patches = interpreter._patch_lang(kernel.fn)
        try:
            return interpreter.InterpretedFunction(kernel.fn).rewrite()(*args, **options)
        finally:
            patches.restore()

    monkeypatch.setattr(JITFunction, "run", launch)
    monkeypatch.setattr(JITFunction, "__call__", call)


def compile_only(monkeypatch, architecture, *kernels):
    """A list that gains, for each launch of `kernels`, the binary that it would have run."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    binaries = []
    for kernel in kernels:
        kernel.run = lambda *args, run=kernel.run, **options: binaries.append(
            run(*args, **options | {"warmup": True})
        )
    return binaries


def resources(binary, directory):
    """The registers, stack and local memory of a thread."""
    cubin = directory / "kernel.cubin"
    cubin.write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
    return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage.decode())}
