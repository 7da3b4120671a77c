"""What the cache relies on in SGLang's Triton and FlashInfer GDN back ends and CUDA graphs.

SGLang's own code runs here on CPU tensors, its Triton kernels in the interpreter. FlashInfer's
kernels and the graphs themselves need a GPU, so what is tested is all that SGLang hands them.
"""

import dataclasses
import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h, fused_recurrent, l2norm
from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as ring
from sglang.srt.configs import mamba_utils
from sglang.srt.layers.attention.base_attn_backend import SharedReadEnds
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.kernels import gdn_flashinfer
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.mamba.prefill_track_metadata import build_prefill_track_plan
from sglang.srt.mem_cache.kv.layout.state import MambaSubPoolSpec
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MambaPool
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.model_executor.cuda_graph_buffer_registry import build_decode_registry
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode

from sglang_gdn_cache.cpu import replay_ring
from sglang_gdn_cache.kernels import CLEAR, Restorer
from testbed.restore import restore_reference
from tests.kernels.variants import interpret_launches

LAYERS, SLOTS, HEADS, K, V = [0, 1, 2], 8, 2, 16, 32
CHANNELS = HEADS * (2 * K + V)
GRID = 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def interpreted(monkeypatch):
    interpret_launches(monkeypatch)
    # The interpreter misses an alias of a builtin, and its loop counters are not tensors.
    monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))
    monkeypatch.setitem(
        vars(chunk_delta_h), "range", lambda end: (tl.full([], i, tl.int32) for i in range(end))
    )


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def changed_slots(before, after):
    return [slot for slot in range(len(before)) if not torch.equal(before[slot], after[slot])]


# The layout of a slot


def pool_arguments():
    shape = mamba_utils.Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=HEADS * V,
        n_groups=HEADS,
        num_heads=HEADS,
        head_dim=V,
        state_size=K,
        conv_kernel=4,
    )
    dtype = mamba_utils.Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    params = mamba_utils.Mamba2CacheParams(shape=shape, layers=LAYERS, dtype=dtype)
    return {"cache_params": params, "mamba_layer_ids": LAYERS, "device": "cpu"}


def state_pool(**options):
    return MambaPool(size=SLOTS - 1, spec_state_size=0, **pool_arguments(), **options)


def static_tensors(**options):
    state = state_pool(**options).mamba_cache
    return [*state.conv, state.temporal]


def unified_tensors():
    spec = MambaSubPoolSpec(
        name="state",
        layer_num=len(LAYERS),
        grow_direction="up",
        conv_state_shapes=((CHANNELS, 3),),
        conv_dtype=torch.bfloat16,
        temporal_state_shape=(HEADS, V, K),
        temporal_dtype=torch.float32,
    )
    raw = torch.zeros(SLOTS * spec.entry_bytes(), dtype=torch.uint8)
    conv, temporal = spec.views(SimpleNamespace(raw=raw, extent_entries=lambda name: SLOTS))
    return [*conv, temporal]


@pytest.mark.parametrize(
    "build",
    [static_tensors, lambda: static_tensors(envelope_layout=True), unified_tensors],
    ids=["static", "envelope", "unified"],
)
def test_every_pool_is_shaped_layer_then_slot_in_strides_that_restore_copies(build):
    conv, ssm = tensors = build()
    assert conv.shape == (len(LAYERS), SLOTS, CHANNELS, 3)
    assert ssm.shape == (len(LAYERS), SLOTS, HEADS, V, K)
    restore = Restorer(tensors)
    expected = [tensor.normal_().clone() for tensor in tensors]
    restore(torch.tensor([1, CLEAR]), torch.tensor([7, 2]))
    restore_reference(expected, [1, CLEAR], [7, 2])
    assert all(map(torch.equal, tensors, expected))


def parts_of_a_slot(pool):
    state = pool.mamba_cache
    return {f.name for f in dataclasses.fields(state) if getattr(state, f.name) is not None}


def test_by_default_a_slot_is_conv_and_ssm_and_nothing_else():
    pool = state_pool()
    assert parts_of_a_slot(pool) == {"conv", "temporal"}
    assert pool.replayssm_write_pos is None
    assert not pool._slot_siblings


@pytest.mark.parametrize(
    ("flag", "rings"), [("enable_linear_replayssm", SLOTS), ("enable_linear_replayssm_spec", 1)]
)
def test_replayssm_has_a_ring_for_each_slot_in_decode_but_for_each_request_in_a_verify(flag, rings):
    pool = state_pool(**{flag: True})
    assert parts_of_a_slot(pool) > {"conv", "temporal"}
    assert pool.mamba_cache.replayssm_d.shape[1] == rings


# How a forward finds a request's slot


@pytest.fixture
def backend():
    """The GDN back end, without the model that its constructor needs, on a real request table."""
    table = HybridReqToTokenPool(
        size=4,
        mamba_size=SLOTS - 1,
        mamba_spec_state_size=0,
        row_width=16,
        enable_memory_saver=False,
        enable_mamba_extra_buffer=False,
        **pool_arguments(),
    )
    table.req_index_to_mamba_index_mapping[1:3] = int32([5, 6])
    same_ids = SimpleNamespace(ids=lambda ids: ids, read_v2p=None)
    backend = object.__new__(gdn_backend.GDNAttnBackend)
    vars(backend).update(
        device="cpu",
        topk=0,
        pad_slot_id=-1,
        req_to_token_pool=table,
        state_pool=table.mamba_pool,
        conv_states_shape=table.mamba_pool.mamba_cache.conv[0].shape,
        prefill_graph_max_seqs=4,
        _state_ids=same_ids,
        _request_ids=same_ids,
        _mamba_chunk_size=GRID,
        _fused_state_indices_ok=False,
        state_indices_list=[],
        query_start_loc_list=[],
        retrieve_next_token_list=[],
        retrieve_next_sibling_list=[],
        retrieve_parent_token_list=[],
    )
    backend.init_cuda_graph_state(max_bs=4, max_num_tokens=4)
    return backend


def batch(mode, rows, lengths=None, prefixes=None, **fields):
    lengths, prefixes = lengths or [1] * len(rows), prefixes or [0] * len(rows)
    tokens = torch.zeros(sum(lengths), dtype=torch.int64)
    return ForwardBatch(
        forward_mode=mode,
        batch_size=len(rows),
        input_ids=tokens,
        positions=tokens,
        out_cache_loc=tokens,
        req_pool_indices=torch.tensor(rows),
        seq_lens=torch.tensor(lengths) + torch.tensor(prefixes),
        seq_lens_sum=sum(lengths) + sum(prefixes),
        extend_seq_lens=int32(lengths),
        extend_seq_lens_cpu=lengths,
        extend_prefix_lens=int32(prefixes),
        extend_prefix_lens_cpu=prefixes,
        extend_start_loc=int32(lengths).cumsum(0) - int32(lengths),
        **fields,
    )


def freeze(backend):
    """Give request row 1 another slot, as a promotion does between two steps."""
    backend.req_to_token_pool.req_index_to_mamba_index_mapping[1] = 3


@pytest.mark.parametrize("mode", [ForwardMode.DECODE, ForwardMode.EXTEND, ForwardMode.MIXED])
def test_an_eager_forward_takes_its_own_copy_of_the_slot_ids_and_pads_with_slot_0(backend, mode):
    first = backend._forward_metadata(batch(mode, [1, 2, 0]))
    freeze(backend)
    second = backend._forward_metadata(batch(mode, [1, 2, 0]))
    assert first.mamba_cache_indices.tolist() == [5, 6, 0]
    assert second.mamba_cache_indices.tolist() == [3, 6, 0]


@pytest.mark.parametrize("fused", [False, True], ids=["torch", "fused"])
@pytest.mark.parametrize("mode", [ForwardMode.DECODE, ForwardMode.TARGET_VERIFY])
def test_a_graph_replay_refills_the_captured_slot_ids(backend, mode, fused, interpreted):
    backend._fused_state_indices_ok = fused
    rows, drafts = torch.tensor([1, 2, 0]), SimpleNamespace(draft_token_num=1)
    captured = backend._capture_metadata(3, rows, mode, drafts).mamba_cache_indices
    backend._replay_metadata(3, rows, mode, drafts, None, num_padding=1)
    freeze(backend)
    assert captured.tolist() == [5, 6, -1]
    backend._replay_metadata(3, rows, mode, drafts, None, num_padding=1)
    assert captured.tolist() == [3, 6, -1]


def test_a_verify_commits_to_the_slots_that_its_forward_read(backend):
    drafts = SimpleNamespace(draft_token_num=1)
    verify = batch(ForwardMode.TARGET_VERIFY, [1, 2], spec_info=drafts)
    backend.forward_metadata = backend._forward_metadata(verify)
    freeze(backend)
    assert backend.forward_state_slots(2, None).working.tolist() == [5, 6]


def capture_prefill(backend, monkeypatch, forward, *, extra_buffer):
    settings = SimpleNamespace(mamba=SimpleNamespace(enable_mamba_extra_buffer=extra_buffer))
    monkeypatch.setattr(gdn_backend, "get_exec", lambda: settings)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    # These tests are of SGLang alone, and an earlier one may have installed our wrappers.
    fill = inspect.unwrap(type(backend)._fill_prefill_graph_metadata)
    monkeypatch.setattr(type(backend), "_fill_prefill_graph_metadata", fill)
    return backend.init_prefill_graph_metadata(forward)


def test_a_prefill_graph_refills_its_slot_ids_and_calls_a_row_with_no_prefix_cold(
    backend, monkeypatch
):
    extend = batch(ForwardMode.EXTEND, [1, 2], lengths=[5, 5], prefixes=[9, 0])
    tables = capture_prefill(backend, monkeypatch, extend, extra_buffer=True)
    freeze(backend)
    backend.refresh_prefill_graph_metadata(tables, extend)
    assert tables.cache_indices.tolist() == [3, 6, -1, -1]
    assert tables.has_initial_state.tolist() == [True, False, False, False]


def test_a_full_graph_cannot_hold_a_prefill(backend):
    """So a layer is captured only with the tables of a breakable graph, which we refill too."""
    with pytest.raises(ValueError, match="Invalid forward mode"):
        backend.init_forward_metadata_out_graph(batch(ForwardMode.EXTEND, [1]), in_capture=True)


@pytest.mark.parametrize("mode", [ForwardMode.DECODE, ForwardMode.TARGET_VERIFY])
def test_the_schedule_stream_is_released_before_a_graph_has_written_its_states(backend, mode):
    """So the request table may be rewritten at once, and a restore needs a fence of its own."""
    assert backend.shared_read_ends(mode) is SharedReadEnds.IN_REPLAY


# What the kernels read and write


def triton_extend(ssm, slots, tokens, start=0, **options):
    """Run the one kernel of Triton's extend that touches the pool; return its chunk states."""
    generator = torch.Generator().manual_seed(1)
    k, w, u = (
        (torch.randn(len(slots), 3 * GRID, HEADS, width, generator=generator) / 8)[:, start:tokens]
        .half()
        .contiguous()
        for width in (K, K, V)
    )
    chunk_states, _ = chunk_delta_h.chunk_gated_delta_rule_fwd_h(
        k, w, u, initial_state=ssm, initial_state_indices=int32(slots), **options
    )
    return chunk_states


def test_tritons_extend_reads_its_slot_whether_or_not_the_row_is_cold(interpreted):
    ssm = torch.zeros(SLOTS, HEADS, V, K)
    ssm[2] = torch.nan
    triton_extend(ssm, [2, 3], tokens=5)
    assert ssm[2].isnan().all()
    assert ssm[3].isfinite().all()


def test_tritons_extend_writes_its_rows_slots_and_no_other(interpreted):
    ssm = unified_tensors()[1][1].normal_()
    before = ssm.clone()
    triton_extend(ssm, [4, -1], tokens=5)
    assert changed_slots(before, ssm) == [4]


def test_tritons_decode_updates_its_rows_slots_at_once_and_no_other(interpreted):
    ssm = unified_tensors()[1][1].normal_()
    before = ssm.clone()
    fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode(
        mixed_qkv=torch.randn(3, CHANNELS),
        a=torch.randn(3, HEADS),
        b=torch.randn(3, HEADS),
        A_log=torch.zeros(HEADS),
        dt_bias=torch.zeros(HEADS),
        scale=1.0,
        initial_state=ssm,
        out=torch.empty(3, 1, HEADS, V),
        ssm_state_indices=int32([6, 2, -1]),
        use_qk_l2norm_in_kernel=True,
    )
    assert changed_slots(before, ssm) == [2, 6]


def ring_steps(verify, commit, folds):
    """Three verifies of one request. After each: its outputs, the pool and the ring's cursors."""
    torch.manual_seed(0)
    drafts, length, slot, row = 4, 16, int32([3]), int32([1])
    state = SimpleNamespace(
        temporal=torch.randn(1, SLOTS, HEADS, V, V),
        replayssm_d=torch.zeros(1, 2, HEADS, length, V),
        replayssm_k=torch.zeros(1, 2, 1, length, V),
        replayssm_g=torch.zeros(1, 2, HEADS, length),
        **dict.fromkeys(("replayssm_rawv", "replayssm_rawk")),
        **dict.fromkeys(("conv", "intermediate_conv_window"), ()),
    )
    cursors = {"write_pos": int32([0, 0]), "cache_base": int32([0, 0])}
    shared = {"is_flush": torch.zeros(2, dtype=torch.int8), "replay_indices": row, **cursors}
    shared |= {"max_spec_len": drafts, "null_block_id": -1}
    yield None, state.temporal.clone(), None
    for accepted, snapshot_step in (4, -1), (3, 1), (4, -1):
        out = verify(
            **{name: torch.randn(drafts, 1, V) for name in "qk"},
            v=torch.randn(drafts, HEADS, V),
            **{name: torch.randn(drafts, HEADS) for name in "ab"},
            A_log=torch.full((HEADS,), -3.0),
            dt_bias=torch.zeros(HEADS),
            checkpoint_state=state.temporal[0],
            **{f"{name}_cache": getattr(state, f"replayssm_{name}")[0] for name in "dkg"},
            **dict.fromkeys(("rawv_cache", "rawk_cache", "beta_cache")),
            out=torch.empty(drafts, HEADS, V),
            query_start_loc=int32([0, drafts]),
            ssm_state_indices=slot,
            max_cache_len=length,
            scale=V**-0.5,
            launch_mode="verify",
            **shared,
        )
        commit(
            spec_state=state,
            state_batch_indices=slot,
            accept_lens=int32([accepted]),
            last_correct_step_indices=int32([accepted - 1]),
            fold_every_commit=folds,
            mamba_track_indices=int32([6]),
            mamba_steps_to_track=int32([snapshot_step]),
            **shared,
        )
        yield out, state.temporal.clone(), torch.stack(list(cursors.values()))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("folds", "written"),
    [(False, [[], [6], [3]]), (True, [[3], [3, 6], [3]])],
    ids=["lazy", "eager"],
)
def test_a_slot_lags_its_ring_but_a_snapshot_does_not_and_the_stand_ins_agree(
    interpreted, folds, written
):
    real = list(
        ring_steps(ring.gdn_replayssm_spec_decode, ring.commit_gdn_replayssm_after_verify, folds)
    )
    assert [changed_slots(a[1][0], b[1][0]) for a, b in itertools.pairwise(real)] == written
    ours = list(ring_steps(replay_ring.verify, replay_ring.commit, folds))
    torch.testing.assert_close(ours, real, atol=1e-4, rtol=1e-4)


def test_the_conv_is_told_that_a_row_is_cold_by_its_prefix_length(backend, monkeypatch):
    calls = []
    monkeypatch.setattr(
        gdn_backend, "causal_conv1d_fn", lambda x, *_, **options: calls.append(options) or x
    )
    extend = batch(ForwardMode.EXTEND, [1, 2], prefixes=[9, 0])
    backend.forward_metadata = backend._forward_metadata(extend)
    layer = SimpleNamespace(conv_weights=None, bias=None, activation="silu")
    backend._convolve_prefill(layer, extend, torch.ones(2, CHANNELS), static_tensors()[0][0], None)
    assert calls[0]["has_initial_state"].tolist() == [True, False]


@pytest.fixture
def flashinfer():
    """SGLang's wrapper, around kernels that record their arguments and add 1 to each state."""
    kernel = object.__new__(gdn_flashinfer.FlashInferGDNKernel)

    def record(**arguments):
        kernel.received = arguments
        return arguments["v"], arguments["initial_state"] + 1

    vars(kernel).update(
        _prefill_fn=record,
        _decode_fn=record,
        _prefill_needs_fp32_state=True,
        _aligned_input_buffers={},
        _aligned_parameter_cache={},
    )
    return kernel


def flashinfer_inputs(rows):
    shapes = [(HEADS, K), (HEADS, K), (HEADS, V), (HEADS,), (HEADS,)]
    return [torch.ones(1, rows, *shape, dtype=torch.bfloat16) for shape in shapes]


def test_flashinfers_extend_reads_a_cold_rows_slot_and_pads_into_slot_0(flashinfer, monkeypatch):
    monkeypatch.setattr(l2norm, "gdn_prefill_qkv_prepare_fwd", lambda *qkv: qkv)
    ssm = torch.randn(SLOTS, HEADS, V, K)
    before = ssm.clone()
    *_, snapshots = flashinfer.extend(
        *flashinfer_inputs(2),
        ssm_states=ssm,
        cache_indices=int32([4, -1]),
        query_start_loc=int32([0, 1, 2]),
        extend_prefix_lens=int32([0, 0]),
        num_state_checkpoints=1,
    )
    assert torch.equal(ssm[4], before[4] + 1)
    assert changed_slots(before, ssm) == [0, 4]
    assert snapshots.dtype == torch.float32


def test_flashinfers_decode_is_handed_the_pool_itself_and_one_slot_a_row(flashinfer):
    ssm = torch.randn(SLOTS, HEADS, V, K)
    flashinfer.decode(
        *flashinfer_inputs(2),
        A_log=torch.zeros(HEADS),
        dt_bias=torch.zeros(HEADS),
        ssm_states=ssm,
        cache_indices=int32([4, 2]),
        query_start_loc=int32([0, 1, 2]),
    )
    assert flashinfer.received["initial_state"] is ssm
    assert flashinfer.received["initial_state_indices"].tolist() == [4, 2]
    assert "output_state_indices" not in flashinfer.received


# Snapshots inside a forward


def test_tritons_chunk_states_are_rounded_and_its_fp32_snapshot_is_exact(interpreted):
    start = torch.randn(SLOTS, HEADS, V, K)
    promoted, snapshot = start.clone(), torch.empty(1, HEADS, V, K)
    triton_extend(promoted, [1], tokens=GRID)
    chunk_states = triton_extend(
        start, [1], tokens=GRID + 9, track_state=snapshot, track_chunk_idx=int32([1])
    )
    assert torch.equal(snapshot[0], promoted[1])
    assert chunk_states.dtype == torch.float16
    assert torch.equal(chunk_states[0, 1], promoted[1].half())


@pytest.mark.parametrize(
    ("dtype", "cut", "same"),
    [(torch.float32, GRID, True), (torch.float32, GRID - 5, False), (torch.float16, GRID, False)],
)
def test_tritons_scan_keeps_its_bits_only_if_cut_on_its_grid_in_fp32(interpreted, dtype, cut, same):
    whole = torch.randn(SLOTS, HEADS, V, K).to(dtype)
    parts = whole.clone()
    triton_extend(whole, [1], tokens=GRID + 9)
    triton_extend(parts, [1], tokens=cut)
    triton_extend(parts, [1], start=cut, tokens=GRID + 9)
    assert torch.equal(whole, parts) == same


def snapshot_batch(*, prefix, length, depth):
    return batch(
        ForwardMode.EXTEND,
        [1],
        lengths=[length],
        prefixes=[prefix],
        mamba_track_indices=torch.tensor([7]),
        mamba_track_mask=torch.tensor([True]),
        mamba_track_seqlens=torch.tensor([depth]),
        mamba_track_seqlens_cpu=[depth],
        mamba_prefill_track_mask_cpu=[True],
    )


@pytest.fixture
def snapshot_grid(monkeypatch):
    """Set SGLang's grid for snapshots, which is the larger of 64 and the page size."""

    def snapshot_grid(tokens):
        for module in forward_batch_info, gdn_flashinfer, gdn_backend:
            monkeypatch.setattr(module, "mamba_cache_chunk_size", lambda: tokens)

    return snapshot_grid


def test_the_snapshot_grid_starts_where_the_extend_does(backend, snapshot_grid):
    snapshot_grid(GRID)
    extend = snapshot_batch(prefix=37, length=200, depth=37 + 2 * GRID + 1)
    plan = backend._forward_metadata(extend)
    assert plan.track_conv_indices.tolist() == [[125, 126, 127]]
    assert plan.track_ssm_h_src.tolist() == [2]
    assert plan.track_ssm_h_dst.tolist() == [7]
    # Triton lists the state before each chunk, and FlashInfer the state after it.
    gdn_flashinfer.maybe_build_flashinfer_checkpoint_plan(extend, plan, "cpu", True)
    assert plan.track_ssm_h_src.tolist() == [1]
    assert plan.state_checkpoint_every_n_tokens == GRID


def test_a_depth_on_the_grid_is_taken_for_the_extends_end():
    """So a snapshot inside the extend must be asked for one token past its depth."""
    plan = build_prefill_track_plan([True], [2 * GRID], [200], [0], GRID, mamba2=False)
    assert (plan.final_rows, plan.h_rows) == ([0], [])


def test_with_large_pages_conv_and_ssm_agree_only_on_the_pages_grid(backend, snapshot_grid):
    snapshot_grid(2 * GRID)

    def depths(asked):
        plan = backend._forward_metadata(snapshot_batch(prefix=0, length=300, depth=asked + 1))
        return int(plan.track_conv_indices[0, -1]) + 1, int(plan.track_ssm_h_src) * GRID

    assert depths(256) == (256, 256)
    assert depths(192) == (128, 192)


def test_flashinfer_has_no_snapshot_in_an_extends_first_chunk(backend, snapshot_grid):
    snapshot_grid(GRID)
    extend = snapshot_batch(prefix=GRID, length=200, depth=GRID + 1)
    plan = backend._forward_metadata(extend)
    with pytest.raises(ValueError, match="precedes the first"):
        gdn_flashinfer.maybe_build_flashinfer_checkpoint_plan(extend, plan, "cpu", True)


def test_only_triton_offers_the_fp32_snapshot():
    assert TritonGDNKernel.supports_track_state_snapshot
    assert not gdn_flashinfer.FlashInferGDNKernel.supports_track_state_snapshot


def test_a_prefill_graph_takes_snapshots_only_with_an_extra_buffer_strategy(
    backend, monkeypatch, snapshot_grid
):
    snapshot_grid(GRID)
    extend = snapshot_batch(prefix=0, length=100, depth=GRID + 1)
    assert capture_prefill(backend, monkeypatch, extend, extra_buffer=True).track_dst[0] == 7
    with pytest.raises(AssertionError, match="without track tables"):
        capture_prefill(backend, monkeypatch, extend, extra_buffer=False)


def test_a_decode_graph_repeats_its_last_snapshot_unless_the_batch_carries_a_mask():
    """So decode batches carry a mask always or never, or a checkpoint would be overwritten."""
    buffers = build_decode_registry(
        device=torch.device("cpu"),
        max_bs=1,
        max_num_token=1,
        seq_len_fill_value=1,
        cache_loc_dtype=torch.int64,
        enable_mamba_track=True,
        share_pool=False,
        register_global_num_tokens=False,
    )

    def replays_a_snapshot(mask):
        decode = batch(ForwardMode.DECODE, [1], mamba_track_mask=mask)
        buffers.fill_from(decode, raw_bs=1, padded_bs=1, raw_num_tokens=1, padded_num_tokens=1)
        return bool(buffers.get_slot("mamba_track_mask").buffer[0])

    assert not replays_a_snapshot(None)
    assert replays_a_snapshot(torch.tensor([True]))
    assert replays_a_snapshot(None)
    assert not replays_a_snapshot(torch.tensor([False]))
