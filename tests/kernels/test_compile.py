"""The restore kernel, compiled for sm_80, sm_90 and sm_100 by the call that would launch it.

The PTX must have 128-bit accesses and 64-bit addresses, and the binary no spill and at most 32
registers. Every row count and alignment must get the binary that the warm-up compiled.
"""

import re

import pytest
import torch

from sglang_gdn_cache.kernels import CLEAR
from sglang_gdn_cache.kernels.layout import Layout
from sglang_gdn_cache.kernels.triton_copy import NUM_WARPS, TILE_BYTES
from tests.kernels.pools import ids
from tests.kernels.variants import ARCHITECTURES, compile_only, load_variant, resources

VECTORS_PER_THREAD = TILE_BYTES // (NUM_WARPS * 32 * 16)


@pytest.fixture
def compile_launches(tmp_path, monkeypatch):
    """Return the binary that each launch of the given restores would run."""

    def compile_launches(architecture, restores=None, fault=None):
        module = load_variant(tmp_path, interpret=False, fault=fault)
        binaries = compile_only(monkeypatch, architecture, module.restore_kernel)
        tensors = [torch.ones(3, 64, 9, dtype=torch.bfloat16), torch.ones(3, 64, 5000)]
        restore = module.TritonCopy(Layout.of(tensors))
        for rows in restores or [(ids([CLEAR]), ids([0]))]:
            restore(*rows)
        return binaries

    return compile_launches


def wide_accesses(binary):
    return [
        len(re.findall(rf"\b{access}\.global\S*\.(?:v4\.b32|v2\.b64)", binary.asm["ptx"]))
        for access in ("ld", "st")
    ]


def wide_addresses(binary):
    """Count `slot * stride + address` done in 64 bits on values that were loaded whole."""
    ptx = binary.asm["ptx"]
    loaded = set(re.findall(r"ld\.global\.b64 \{ (%rd\d+) \}", ptx))
    sums = re.findall(r"mad\.lo\.s64\s+%rd\d+, (\S+), (\S+), (\S+);", ptx)
    return sum(loaded.issuperset(operands) for operands in sums)


def restores_of_every_size_and_alignment():
    slots = torch.arange(64)
    return [
        (slots[start : start + rows], slots[32 - start :][:rows])
        for rows in (1, 2, 16, 17)
        for start in (0, 1)
    ]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_aligned_tile_moves_in_128_bit_accesses(architecture, compile_launches):
    (binary,) = compile_launches(architecture)
    assert re.search(rf"\.target sm_{architecture}a?\b", binary.asm["ptx"])
    assert wide_accesses(binary) == [VECTORS_PER_THREAD, VECTORS_PER_THREAD]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_both_slot_offsets_have_64_bits(architecture, compile_launches):
    (binary,) = compile_launches(architecture)
    assert wide_addresses(binary) == 2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernel_neither_spills_nor_limits_occupancy(architecture, compile_launches, tmp_path):
    (binary,) = compile_launches(architecture)
    used = resources(binary, tmp_path)
    # 65,536 registers serve 2,048 threads on each of these GPUs.
    assert used["REG"] <= 32
    assert used["STACK"] == used["LOCAL"] == binary.metadata.shared == 0


def test_the_bounds_check_is_in_the_binary(compile_launches):
    (binary,) = compile_launches(90)
    assert "__assertfail" in binary.asm["ptx"]


def test_each_restore_is_one_launch_of_the_binary_that_warm_up_compiled(compile_launches):
    restores = [(ids([CLEAR]), ids([0])), *restores_of_every_size_and_alignment()]
    binaries = compile_launches(90, restores)
    assert len(binaries) == len(restores)
    assert all(binary is binaries[0] for binary in binaries)


@pytest.mark.parametrize("argument", ['"sources", ', '"rows", '])
def test_the_check_fails_when_triton_may_specialise(argument, compile_launches):
    restores = restores_of_every_size_and_alignment()[:3]
    binaries = compile_launches(90, restores, fault=(argument, ""))
    assert len({binary.hash for binary in binaries}) > 1


def test_the_check_fails_without_the_alignment_hint(compile_launches):
    (binary,) = compile_launches(90, fault=("(tl.int32)), 16)", "(tl.int32)), 4)"))
    assert wide_accesses(binary) == [0, 0]


def test_the_check_fails_with_a_32_bit_offset(compile_launches):
    fault = ("source * slot_stride", "source.to(tl.int32) * slot_stride.to(tl.int32)")
    (binary,) = compile_launches(90, fault=fault)
    assert wide_addresses(binary) == 1
