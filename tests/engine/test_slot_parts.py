"""A restore does to SGLang's real pool what that pool's own copy and clear do."""

import copy
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.ple_state_pool import NGramPool, ShortConvPool

from sglang_gdn_cache.core import StateError
from sglang_gdn_cache.engine.scheduler import snapshots
from sglang_gdn_cache.engine.scheduler.slot_parts import SlotParts
from sglang_gdn_cache.kernels import CLEAR, Restorer
from tests.engine.test_backend_assumptions import SLOTS, state_pool

SIZE = {"size": SLOTS - 1, "device": "cpu"}


def qwen4_state(*further):
    windows = ShortConvPool(state_shape=(24, 9), layer_ids=[0, 2], dtype=torch.bfloat16, **SIZE)
    ngram, pool = NGramPool(context_len=2, eos_token_id=248_044, **SIZE), state_pool()
    for sibling in windows, ngram, *further:
        pool.register_slot_state(sibling)
    return SimpleNamespace(pool=pool, short_conv_pool=windows, ngram_pool=ngram)


def a_later_models_part():
    return NGramPool(context_len=5, eos_token_id=-3, **SIZE)


def contents(pool):
    """Every tensor of the pool, found without `SlotParts`."""
    owners = (vars(sibling).values() for sibling in pool._slot_siblings)
    others = [value for values in owners for value in values if isinstance(value, torch.Tensor)]
    return [*pool.mamba_cache.conv, pool.mamba_cache.temporal, *others]


def agrees_with_the_pool(state, tensors, reset):
    restore = Restorer(tensors, reset)
    for tensor in contents(state.pool):
        tensor.random_(1, 200, generator=torch.Generator().manual_seed(0))
    before = copy.deepcopy(contents(state.pool))
    state.pool.copy_from(torch.tensor([1, 1]), torch.tensor([7, 3]))
    state.pool.clear_slots(torch.tensor([2]))
    expected = copy.deepcopy(contents(state.pool))
    for tensor, old in zip(contents(state.pool), before, strict=True):
        tensor.copy_(old)
    restore(torch.tensor([1, 1, CLEAR]), torch.tensor([7, 3, 2]))
    return all(map(torch.equal, contents(state.pool), expected))


def test_every_part_is_copied_and_cleared_as_the_pool_would():
    state = qwen4_state(a_later_models_part())
    tensors, reset = SlotParts.of(state).tensors, state.pool.clear_slots
    assert agrees_with_the_pool(state, tensors, reset)
    assert not agrees_with_the_pool(state, tensors, None)
    for i in range(len(tensors)):
        assert not agrees_with_the_pool(state, tensors[:i] + tensors[i + 1 :], reset)


def test_only_a_part_that_no_wrapper_snapshots_is_unknown():
    assert not SlotParts.of(qwen4_state()).has_unknown
    assert SlotParts.of(qwen4_state(a_later_models_part())).has_unknown


def test_a_window_that_a_forward_did_not_take_stops_the_server():
    work = SimpleNamespace(layers={0, 1, 2})
    snapshots.place(snapshots.Order([70], [(0, 64)], torch.tensor([3]), work, windows=2))
    with pytest.raises(StateError, match="2 of the 3 windows"):
        snapshots.collect(layers=3, windows=3)
