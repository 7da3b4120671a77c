"""Private copies of the kernel's module, interpreted or compiled, with or without a fault."""

import importlib.util
import inspect

import triton

from sglang_gdn_cache.kernels import triton_copy


def load_variant(directory, *, interpret, fault=None):
    """Triton picks its interpreter as a kernel is defined, so the choice ends with this call."""
    source = inspect.getsource(triton_copy)
    if fault:
        assert fault[0] in source, "the fault no longer applies to the kernel's source"
        source = source.replace(*fault)
    path = directory / "variant.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(f"{triton_copy.__package__}.variant", path)
    module = importlib.util.module_from_spec(spec)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        spec.loader.exec_module(module)
    return module
