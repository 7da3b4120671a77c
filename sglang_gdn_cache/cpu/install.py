"""Installs the torch stand-ins in place of SGLang's kernels.

Each replaces a name in the module that calls it, so SGLang's kernels stay importable.
"""

# mypy: disable-error-code="method-assign"

import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.platforms.interface import reject_out_of_tree_path

from sglang_gdn_cache.cpu import (
    ATTENTION_BACKEND,
    budget,
    conv,
    delta_rule,
    draft_tree,
    experts,
    host_copies,
    kda,
    layers,
    pages,
    sparse,
    state_copies,
    state_space,
)

# About 2,000 states and 250,000 tokens of the small models.
_MIN_POOL_MB = 256
_REQUEST_TABLE_SHARE = 1 / 8


def _replace(module: str, **stand_ins: Any) -> None:
    target = importlib.import_module(f"sglang.srt.{module}")
    for name, stand_in in stand_ins.items():
        if not hasattr(target, name):
            raise RuntimeError(f"{target.__name__} has no {name}; install sglang==1.0.1.")
        setattr(target, name, stand_in)


def _attention_backend(runner: Any) -> Any:
    """Build the attention back end, and install the stand-ins that only this model needs.

    SGLang calls this before any forward.
    """
    from sglang.srt.configs.hybrid_arch import hybrid_kda_config, mamba2_config
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.qsa.config import is_qwen_qsa

    from sglang_gdn_cache.cpu.attention import TorchAttention
    from sglang_gdn_cache.cpu.attention_kinds import LatentAttention, PaddedAttention

    if is_qwen_qsa(runner.model_config.hf_config):
        _install_sparse_attention()
    if mamba2_config(runner.model_config):
        _install_mamba2()
    if hybrid_kda_config(runner.model_config):
        _install_kda()
    if runner.use_mla_backend:
        _absorb_latent_attention()
        return LatentAttention(runner)
    if dp_attention.is_dp_attention_enabled():
        _replace("layers.dp_attention", memcpy_func=dp_attention.memcpy_cpu)
        # SGLang registers these collectives for accelerators alone.
        group = GroupCoordinator
        group.all_gather_into_tensor = group._all_gather_into_tensor
        group.reduce_scatter_tensor = group._reduce_scatter_tensor
        _replace("distributed.parallel_state", inplace_all_reduce=_sum_across_ranks)
        return PaddedAttention(runner)
    return TorchAttention(runner)


def _sum_across_ranks(tensor: torch.Tensor, group_name: str) -> None:
    from sglang.srt.distributed.parallel_state import _groups

    torch.distributed.all_reduce(tensor, group=_groups[group_name]().device_group)


def _reject_but_unified(platform: Any, *, subsystem: str) -> None:
    if "--enable-unified-memory" not in subsystem:
        reject_out_of_tree_path(platform, subsystem=subsystem)


class _TorchWithoutPinning:
    """Takes the place of `torch` in a module that creates its tensors pinned."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(torch, name)
        if name in ("tensor", "zeros"):
            return lambda *args, pin_memory=False, **kwargs: member(*args, **kwargs)
        return member


class _TorchWithWideProducts:
    """Takes the place of `torch` in a module that asks a product for a dtype of its own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def mm(self, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
        return a.to(out_dtype) @ b.to(out_dtype)


class _TorchOnTheCpu:
    """Takes the place of `torch` in a module that asks for the default device's module.

    A torch that was built for CUDA returns `torch.cuda`, even on a host without a GPU.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def get_device_module(self, device: object = None) -> Any:
        return torch.cpu


class _TorchInFullPrecision:
    """Takes the place of `torch` in a module that uses bf16 whatever --dtype says."""

    def __getattr__(self, name: str) -> Any:
        return torch.float32 if name == "bfloat16" else getattr(torch, name)


@functools.cache
def install_runtime() -> None:
    """Install the stand-ins that a worker needs before its model is loaded."""
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.model_loader import loader

    register_attention_backend(ATTENTION_BACKEND)(_attention_backend)
    _replace("mem_cache.kv_cache_configurator", reject_out_of_tree_path=_reject_but_unified)
    initialize = loader._initialize_model

    def initialize_model(model_config: Any, *args: Any, **kwargs: Any) -> Any:
        is_qwen4 = model_config.hf_config.model_type.startswith("qwen4")
        if is_qwen4 and model_config.dtype == torch.float32:
            _widen_qwen4()
        return initialize(model_config, *args, **kwargs)

    _replace("model_loader.loader", _initialize_model=initialize_model)


def _widen_qwen4() -> None:
    """Run all of Qwen4 in fp32. SGLang fixes its residual mixers and its index keys at bf16."""
    from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool

    for module in ("models.qwen4_exp", "mem_cache.qsa_kv_pool"):
        _replace(module, torch=_TorchInFullPrecision())
    QSATokenToKVPool.index_state_dtype = torch.float32


@functools.cache
def install_kernels() -> None:
    """Install the stand-ins that a worker needs to run its model."""
    from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
    from sglang.kernels.ops.attention.triton_gdn_fused_proj import (
        qwen3_5_gdn_prefill_projection_views,
    )
    from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
    from sglang.srt.mem_cache.allocation import get_last_loc_torch
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    # Pinning needs an accelerator's driver, and SGLang does not always ask first.
    torch.Tensor.pin_memory = lambda self, *_, **__: self  # type: ignore[method-assign]
    for module in ("lora.layers", "lora.backend.torch_backend"):
        _replace(module, torch=_TorchWithoutPinning())
    _replace("managers.scheduler_components.weight_updater", torch=_TorchOnTheCpu())
    # SGLang compiles a few tiny functions, which takes a C++ compiler and many seconds.
    torch.compiler.set_stance("force_eager")
    _replace("mem_cache.allocation", get_last_loc_triton=get_last_loc_torch)
    _replace("mem_cache.kv.alloc.chain", **pages.KERNELS)
    _replace(
        "layers.attention.linear.gdn_backend",
        causal_conv1d_fn=conv.extend,
        causal_conv1d_fn_triton=conv.extend,
        causal_conv1d_update=conv.update,
        fused_gdn_gating=delta_rule.gating,
    )
    _replace(
        "layers.attention.linear.kernels.gdn_triton",
        chunk_gated_delta_rule=delta_rule.extend,
        fused_recurrent_gated_delta_rule_packed_decode=delta_rule.packed_decode,
        fused_sigmoid_gating_delta_rule_update=delta_rule.verify,
    )
    _replace(
        "layers.attention.hybrid_linear_attn_backend",
        track_mamba_states_all_layers=state_copies.track_all_layers,
        track_mamba_states_if_needed=state_copies.track_one_layer,
        scatter_mamba_states_after_mtp_verify=state_copies.commit_drafts,
    )
    _replace(
        "models.qwen3_5",
        fused_qkvzba_split_reshape_cat_contiguous=qwen3_5_gdn_prefill_projection_views,
        fused_sigmoid_mul=layers.sigmoid_mul,
    )
    _replace("models.qwen3_next", fused_qkvzba_split_reshape_cat=layers.split_interleaved)
    _replace("models.qwen2_moe", fused_gate_sigmoid_mul_add=layers.add_shared_expert)
    # As the GPU's kernels do, the stand-ins work in place on the strided pools of unified memory.
    GDNAttnBackend._prefill_kernels_follow_slot_pitch = lambda *_: True
    FusedRMSNormGated.forward = layers.gated_norm
    # This would launch a Triton kernel that the platform's defaults have turned off.
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    _install_host_tier()


def _install_mamba2() -> None:
    mixer = "layers.attention.mamba.mamba"
    _replace(
        mixer,
        mamba_chunk_scan_combined=state_space.extend,
        selective_state_update=state_space.update,
    )
    # SGLang's mixer module imports these kernels only on a GPU.
    vars(importlib.import_module(f"sglang.srt.{mixer}")).update(
        causal_conv1d_fn=conv.extend,
        causal_conv1d_fn_triton=conv.extend,
        causal_conv1d_update=conv.update,
        causal_conv1d_update_triton=conv.update,
    )
    _replace("models.nemotron_h", torch=_TorchWithWideProducts())
    _replace("layers.moe.fused_moe_native", moe_forward_native=experts.run)


def _install_sparse_attention() -> None:
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

    QSAIndexer.forward = QSAIndexer._forward_impl  # It names no forward for a plugin's platform.
    _replace("layers.attention.qsa.metadata", gather_qsa_compressed_keys=sparse.gather_keys)
    _replace("layers.attention.qsa.qsa_indexer", qsa_fast_topk=sparse.best_blocks)
    _replace("layers.attention.qwen_sparse_attn_backend", qsa_sparse_attention=sparse.attend)


def _install_kda() -> None:
    _replace(
        "layers.attention.linear.kda_backend",
        causal_conv1d_fn=kda.convolve,
        causal_conv1d_update=conv.update,
    )
    _replace(
        "layers.attention.linear.kernels.kda_triton",
        chunk_kda=kda.extend,
        fused_recurrent_kda_packed_decode=kda.packed_decode,
        fused_sigmoid_gating_delta_rule_update=kda.verify,
    )
    _replace("layers.moe.fused_moe_native", moe_forward_native=experts.run)


def _absorb_latent_attention() -> None:
    """Always use absorbed MLA. SGLang would expand the keys of a batch with no cached prefix."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handler

    handler.AttentionBackendRegistry.register(
        ATTENTION_BACKEND, lambda *_: handler.AttnForwardMethod.MLA
    )


def _install_host_tier() -> None:
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

    _replace("mem_cache.pool_host.common", _cuda_host_register=lambda *_: None)
    # SGLang leaves 10 GiB of the host alone, which a small machine does not have free.
    _replace("mem_cache.pool_host.base", HICACHE_HOST_MEMORY_RESERVE_BYTES=0)
    # These modules allocate pinned memory for a page that is read from storage.
    for module in ("pool_host.mha", "pool_host.mamba", "pool_host.unified", "memory_pool_host"):
        _replace(f"mem_cache.{module}", torch=_TorchWithoutPinning())
    # These modules import their kernels only on a GPU, so there is no name to replace.
    for module in ("pool_host.mha", "pool_host.mamba", "memory_pool_host"):
        vars(importlib.import_module(f"sglang.srt.mem_cache.{module}")).update(
            transfer_kv_all_layer_direct_lf_pf=host_copies.store_all_layers,
            transfer_kv_per_layer_direct_pf_lf=host_copies.load_one_layer,
            transfer_kv_mamba_lf_pf=host_copies.store_states,
            transfer_kv_mamba_pf_lf=host_copies.load_states,
            transfer_kv_all_layer_lf_pf=host_copies.store_kv,
            transfer_kv_per_layer_pf_lf=host_copies.load_kv,
        )
    MHATokenToKVPoolHost._device_row_stride_kwargs = lambda self, *_, **__: {
        "row_stride": self.device_row_stride_bytes
    }


def keep_overlap_in_speculation() -> None:
    """Keep overlap scheduling on with speculation, as on a GPU. SGLang turns it off on a CPU."""
    _replace("arg_groups.speculative_hook", _disable_overlap_schedule_for_cpu=lambda _: None)


@functools.cache
def install_speculation() -> None:
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    from sglang_gdn_cache.cpu.attention import TorchAttention, TorchDraftAttention

    # SGLang imports this one kernel whatever the device.
    kernels: Any = SimpleNamespace(reconstruct_indices_from_tree_mask=draft_tree.link_from_mask)
    sys.modules.setdefault("sgl_kernel.speculative", kernels)
    _replace("mem_cache.allocation", assign_req_to_token_pool_func=draft_tree.assign_locations)
    _replace("managers.overlap_utils", gather_spec_extras=draft_tree.gather_rows)
    _replace(
        "speculative.eagle_utils",
        build_tree_kernel_efficient_func=draft_tree.build,
        verify_tree_greedy_func=draft_tree.accept_greedy,
        tree_speculative_sampling_target_only=draft_tree.accept_sampled,
        top_k_renorm_prob=draft_tree.keep_top_k,
        top_p_renorm_prob=draft_tree.keep_top_p,
    )
    _replace(
        "speculative.eagle_worker_common",
        assign_draft_cache_locs_contiguous_func=draft_tree.draft_locations,
        fill_bonus_tokens_func=draft_tree.last_accepted,
    )
    _replace(
        "speculative.spec_utils",
        fill_front_out_cache_loc_func=draft_tree.leading_locations,
        fill_accept_out_cache_loc_func=draft_tree.accepted_locations,
    )
    DraftBackendFactory._create_triton_prefill_backend = lambda self: (
        ATTENTION_BACKEND,
        TorchAttention(self.draft_model_runner),
    )
    DraftBackendFactory._create_triton_decode_backend = lambda self: (
        ATTENTION_BACKEND,
        TorchDraftAttention(self.draft_model_runner, self.topk, self.speculative_num_steps),
    )


def limit_pools(model: torch.nn.Module) -> None:
    """Give the pools a fixed budget, where SGLang would fill the host's memory."""
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    if hasattr(KVCacheConfigurator._profile_available_bytes, "__wrapped__"):
        return  # A draft model shares its target's budget.
    weights_mb = sum(weight.nbytes for weight in model.parameters()) >> 20
    budget_mb = budget.configured_mb() or max(_MIN_POOL_MB, weights_mb)
    _replace(
        "mem_cache.kv_cache_configurator",
        get_available_gpu_memory=lambda *_, **__: budget_mb / 1024,
        mm_runtime_reservation_gb=lambda **_: 0,
    )
    profile = KVCacheConfigurator._profile_available_bytes

    @functools.wraps(profile)
    def without_slack(self: Any, pre_model_load_memory: float) -> int:
        return int(profile(self, 0))

    KVCacheConfigurator._profile_available_bytes = without_slack
    _limit_request_table()


def _limit_request_table() -> None:
    """Limit unified memory's request table to a share of the pools' budget.

    The table has a row of the context's length for each request that may run. SGLang plans for at
    least 2,048 rows, which is little on a GPU but would take all of our budget.
    """
    from sglang.srt.mem_cache.kv.sizing import _request_estimate

    def within_share(plan: Any, inputs: Any) -> int:
        running = int(_request_estimate(plan, inputs))
        if inputs.max_running_requests is not None or inputs.budget_bytes is None:
            return running
        rows = inputs.budget_bytes * _REQUEST_TABLE_SHARE / (4 * inputs.req_to_token_row_width)
        return min(running, max(1, int(rows)))

    _replace("mem_cache.kv.sizing", _request_estimate=within_share)
