"""SGLang's own scheduler in this process, with no model, sockets or threads behind it.

The event loop, admission, retraction, result processing, pools and tree are the real ones.
The caller supplies the forward.
"""

import functools
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig, ModelImpl
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.mem_cache import allocation, registry
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator, paged
from sglang.srt.mem_cache.kv.alloc import chain
from sglang.srt.mem_cache.kv.build import UnifiedBuildContext, build_unified_pools
from sglang.srt.mem_cache.kv.decl import MHAGeometry, StateGeometry, kv_layer_decls
from sglang.srt.mem_cache.kv.sizing import KVSizingInputs
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.runtime_context import get_context, get_exec, get_memory, get_parallel, get_schedule
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool

from sglang_gdn_cache.cpu import install, pages
from sglang_gdn_cache.cpu.draft_tree import assign_locations
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.resolution import REQUIRED
from sglang_gdn_cache.engine.scheduler import snapshots
from sglang_gdn_cache.engine.scheduler.startup import build_cache
from sglang_gdn_cache.replay.simulation.allocators import CountedTokens
from sglang_gdn_cache.replay.simulation.pools import empty_kv_pool, state_params

VOCAB_SIZE = 1 << 16

# What SGLang resolves for a hybrid model on a GPU.
_RESOLVED = {
    "device": "cpu",
    "page_size": 1,
    "chunked_prefill_size": 8192,
    "attention_backend": "torch_native",
    "uses_mamba_radix_cache": True,
    "mamba_radix_cache_strategy": "extra_buffer",
    "_mamba_cache_chunk_size": 64,
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
}
HOST_TIER = {
    "enable_hierarchical_cache": True,
    "hicache_ratio": 2,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
}
"""The flags of a host tier that works on a CPU."""
_install_host_tier = functools.cache(install._install_host_tier)
_GROUPS = ("tp_group", "attn_tp_group", "attn_cp_group", "pp_group", "world_group")
_RANKS = {f"{kind}_rank": 0 for kind in ("tp", "pp", "attn_tp", "attn_cp", "attn_dp", "attn_dcp")}
_ALONE = SimpleNamespace(
    cpu_group=None,
    world_size=1,
    rank_in_group=0,
    first_rank=0,
    is_first_rank=True,
    is_last_rank=True,
)

Forward = Callable[..., Any]


class ModellessScheduler(scheduler_module.Scheduler):
    def __init__(self, forward: Forward, counted_kv: bool) -> None:
        self._forward, self._counted_kv = forward, counted_kv
        self.inbox: list[Any] = []
        self._before_iteration: Callable[[], bool] = lambda: False
        super().__init__(runtime_context.get_server_args(), SimpleNamespace(nccl_port=0))
        self._war_barrier_enabled = get_schedule().launches_before_result

    def run_while(self, goes_on: Callable[[], bool]) -> None:
        """Run the event loop, which asks `goes_on` before each iteration and can be resumed."""
        self._before_iteration = goes_on
        overlaps = get_schedule().launches_before_result
        try:
            with torch.cpu.stream(self.schedule_stream):
                self.event_loop_overlap() if overlaps else self.event_loop_normal()
        except _Paused:
            pass

    def increment_scheduler_iterations(self) -> None:
        if not self._before_iteration():
            raise _Paused

    def init_model_config(self) -> None:
        self.model_config = _model_config()

    def init_ipc_channels(self, port_args: Any) -> None:
        sink = SimpleNamespace(send_output=lambda *_, **__: None)
        self.ipc_channels = SimpleNamespace(
            send_to_tokenizer=sink, send_to_detokenizer=sink, send_metrics_from_scheduler=None
        )
        self.load_snapshot_writer = self.recv_from_tokenizer = None

    def init_request_receiver(self) -> None:
        self.request_receiver = SimpleNamespace(
            recv_requests=self._receive, has_pending=lambda: False, wait_for_progress=lambda: None
        )

    def init_model_worker(self) -> None:
        schedule = get_schedule()
        stream = torch.cpu.Stream()
        unified = self.enable_unified_memory
        table, allocator = _unified_pools(stream) if unified else _separate_pools(self._counted_kv)
        sampling = SamplingParamsPool(num_rows=table.size + 1, vocab_size=VOCAB_SIZE, device="cpu")
        runner = SimpleNamespace(
            model_config=self.model_config,
            device="cpu",
            forward_stream=stream,
            max_running_requests=table.size,
            req_to_token_pool=table,
            token_to_kv_pool=allocator.get_kvcache(),
            token_to_kv_pool_allocator=allocator,
            ngram_embedding_manager=SimpleNamespace(prepare_for_forward=lambda batch, **_: batch),
            mtp_draft_device_pools=(),
            mtp_draft_mamba_pools=(),
            prefill_aware_swa=False,
            attn_backend=None,
            canary_manager=None,
            hisparse_coordinator=None,
            shared_read_done_event=None,
        )
        self.tp_worker = self.model_worker = SimpleNamespace(
            model_runner=runner,
            last_shared_read_runner=runner,
            model_config=self.model_config,
            forward_batch_generation=self._run_forward,
            get_memory_pool=lambda: (table, allocator, sampling),
            on_verify_complete_cpu=lambda *_, **__: None,
            register_hicache_layer_transfer_counter=lambda counter: None,
            is_hybrid_swa=False,
            tokenizer=None,
        )
        self.draft_worker = self.external_corpus_manager = self.pad_input_ids_func = None
        self.device, self.random_seed = "cpu", 0
        self.max_total_num_tokens, self.max_running_requests = allocator.size, table.size
        self.max_prefill_tokens, self.max_queued_requests = schedule.max_prefill_tokens, None
        self.max_req_len = min(_context_length(), allocator.size) - 1
        self.max_req_input_len = self.max_req_len - 5
        for name in (*_GROUPS, "dp_tp_group"):
            setattr(self, name, _ALONE)
            setattr(self, name.replace("_group", "_cpu_group"), None)
        self.init_streams(runner)
        self.init_min_free_slots_delayer()

    def init_moe_gemm_config(self) -> None:
        self.require_mlp_sync = False

    def _run_forward(self, *args: Any, **kwargs: Any) -> Any:
        if snapshots.order is not None:
            layers = set(range(self.tree_cache.states.layers))
            snapshots.order.work = SimpleNamespace(layers=layers)
        return self._forward(*args, **kwargs)

    def _receive(self, local_reqs: list[Any]) -> list[Any]:
        received, self.inbox = local_reqs + self.inbox, []
        return received

    def _not_needed(self) -> None:
        pass

    init_mamba_backend = init_model_execution_configs = _not_needed
    init_startup_timing_summary = emit_metrics_constants = _not_needed


class _Paused(Exception):
    pass


@contextmanager
def scheduler_with(
    forward: Forward, ours: bool = True, counted_kv: bool = False, **flags: Any
) -> Iterator[Any]:
    """A scheduler under these server arguments, which must give the pools' sizes.

    Those are max_running_requests, max_mamba_cache_size, max_total_tokens and context_length.
    With `counted_kv` the KV pool only counts its tokens.
    """
    arguments = _RESOLVED | flags | {"pp_max_micro_batch_size": flags["max_running_requests"]}
    if ours:
        arguments |= REQUIRED | {"radix_cache_backend": settings.BACKEND}
        arguments["disable_mamba_decode_tracking"] = not flags.get("speculative_algorithm")
    if flags.get("enable_hierarchical_cache"):
        _install_host_tier()
    with ExitStack() as stack:
        for manager in (
            mock.patch.dict(os.environ),
            mock.patch.dict(registry._RADIX_CACHE_REGISTRY, {settings.BACKEND: build_cache}),
            mock.patch.object(scheduler_module, "bootstrap"),
            mock.patch.object(scheduler_module, "create_scheduler_watchdog"),
            mock.patch.object(allocation, "get_last_loc_triton", allocation.get_last_loc_torch),
            mock.patch.object(allocation, "assign_req_to_token_pool_func", assign_locations),
            mock.patch.dict(vars(chain), pages.KERNELS),
            # Pinning needs an accelerator's driver, and SGLang does not always ask first.
            mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
            get_context().override_server_args(**arguments),
            get_parallel().override(dp_rank=None, **_RANKS, **dict.fromkeys(_GROUPS, _ALONE)),
        ):
            stack.enter_context(manager)
        settings.set_enabled(ours)
        if ours:
            seams.install()
        yield ModellessScheduler(forward, counted_kv)


def generate_request(rid: str, prompt: Sequence[int], sampling: dict[str, Any], **more: Any) -> Any:
    """What the tokenizer manager would send."""
    params = SamplingParams(temperature=0, **sampling)
    params.normalize(None)
    return TokenizedGenerateReqInput(
        rid=rid,
        input_ids=array("q", prompt),
        sampling_params=params,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        stream=False,
        **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids")),
        token_ids_logprob=None,
        **more,
    )


def _context_length() -> int:
    return int(runtime_context.get_model().context_length)


@functools.cache
def _model_config() -> Any:
    config = transformers.Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=1 << 22,
        full_attention_interval=4,
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model_config = ModelConfig(folder)
    # Finding this out would import every model that SGLang has.
    model_config._resolved_model_impl = ModelImpl.SGLANG
    return model_config


def _unified_pools(forward_stream: Any) -> tuple[Any, Any]:
    """One memory that holds the published tokens and slots, at 128 tokens to a slot."""
    schedule, params = get_schedule(), state_params(128 * 8)
    kv = MHAGeometry(head_num=1, head_dim=8, v_head_dim=8, kv_cache_dtype=torch.float16)
    storage = build_unified_pools(
        decls=kv_layer_decls(
            full_layer_ids=[1],
            full_geometry=kv,
            state_layer_ids=[0],
            state_geometry=StateGeometry.of(params),
            checkpoint_interval=_RESOLVED["_mamba_cache_chunk_size"],
        ),
        page_size=schedule.page_size,
        sizing=KVSizingInputs(
            full_tokens=schedule.max_total_tokens,
            state_slots=schedule.max_mamba_cache_size,
            max_running_requests=schedule.max_running_requests,
            req_to_token_row_width=_context_length() + schedule.page_size,
        ),
        ctx=UnifiedBuildContext(
            device="cpu",
            start_layer=0,
            end_layer=2,
            enable_memory_saver=False,
            need_sort=False,
            forward_stream=forward_stream,
            max_num_reqs=schedule.max_running_requests,
            state_cache_params=params,
            enable_mamba_extra_buffer=True,
            launches_before_result=schedule.launches_before_result,
        ),
    )
    storage.allocator.state.bind_routes(storage.allocator.get_kvcache().layer_router)
    return storage.requests, storage.allocator


def _separate_pools(counted_kv: bool) -> tuple[Any, Any]:
    """Pools of the published sizes, with a few bytes to an entry."""
    schedule, mamba = get_schedule(), get_exec().mamba
    table = HybridReqToTokenPool(
        size=schedule.max_running_requests,
        mamba_size=schedule.max_mamba_cache_size,
        mamba_spec_state_size=schedule.max_running_requests,
        row_width=_context_length() + schedule.page_size,
        device="cpu",
        enable_memory_saver=False,
        cache_params=state_params(16),
        mamba_layer_ids=[0],
        enable_mamba_extra_buffer=mamba.enable_mamba_extra_buffer,
        enable_overlap_schedule=schedule.launches_before_result,
    )
    page = schedule.page_size
    tokens = schedule.max_total_tokens // page * page
    # A host tier copies KV, and takes its size from the device's.
    kv = empty_kv_pool(table, page, tokens if get_memory().enable_hierarchical_cache else None)
    if counted_kv:
        allocator = CountedTokens(tokens, kv, page)
    elif page == 1:
        allocator = TokenToKVPoolAllocator(tokens, torch.float16, "cpu", kv, need_sort=False)
    else:
        allocator = paged.PagedTokenToKVPoolAllocator(tokens, page, torch.float16, "cpu", kv, False)
    table.state.bind_routes(kv.layer_router)
    allocator.state = table.state
    return table, allocator
