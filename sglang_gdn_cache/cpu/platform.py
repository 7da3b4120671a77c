"""The platform class. SGLang loads it while half imported itself, so keep imports here few."""

import gc
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from sglang_gdn_cache.cpu import ATTENTION_BACKEND, budget


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    """Runs SGLang's GPU code paths, with torch stand-ins for the kernels.

    These settings differ from a GPU's:

    - The state and KV pools get SGLANG_GDN_CPU_POOL_MB, by default 256 MiB or the size of the
      weights if that is larger. --mem-fraction-static has no effect. Under unified memory the
      request table gets an eighth of that, unless --max-running-requests is set.
    - The convolution state is fp32 under --dtype float32, unless SGLANG_MAMBA_CONV_DTYPE is set.
    - Qwen4's residual mixers, n-gram table and index keys are fp32 too under that dtype.
    - The attention back end is named `triton`, but computed in torch.
    - The LoRA back end is `torch_native`.
    - A host tier uses `direct` transfers and the `page_first_direct` layout, except with unified
      memory. It leaves no reserve of 10 GiB of host memory.

    Overlap scheduling stays on with speculation, as on a GPU. Releasing memory flushes the cache
    and frees nothing, as on a GPU without --enable-memory-saver.
    """

    _enum = PlatformEnum.OOT

    def __init__(self) -> None:
        # Imports dominate start-up, and by default a fifth of their time is garbage collection.
        gc.set_threshold(50_000)

    def empty_cache(self) -> None:
        """Do nothing: a CPU has no allocator cache, and the inherited collection is slow."""

    def apply_server_args_defaults(self, server_args: Any) -> None:
        budget.configured_mb()  # A bad value stops the launcher, not a scheduler.
        # SGLang has by now chosen a back end of its own CPU engine, which is not installed.
        if server_args.attention_backend in (None, "intel_amx", "torch_native"):
            server_args.attention_backend = ATTENTION_BACKEND
        if server_args.dtype in ("float", "float32") and not envs.SGLANG_MAMBA_CONV_DTYPE.is_set():
            envs.SGLANG_MAMBA_CONV_DTYPE.set("float32")
        # SGLang wants a NUMA node per rank, or this list, which only its own engine applies.
        ranks = server_args.tp_size * server_args.dp_size * server_args.pp_size
        if ranks > 1:
            os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(["0"] * ranks))
        if server_args.lora_backend == "csgmv":
            server_args.lora_backend = "torch_native"
        if server_args.enable_hierarchical_cache and not server_args.enable_unified_memory:
            server_args.hicache_io_backend = "direct"
            server_args.hicache_mem_layout = "page_first_direct"
        if server_args.speculative_algorithm:
            from sglang_gdn_cache.cpu.install import keep_overlap_in_speculation

            keep_overlap_in_speculation()
            envs.SGLANG_NATIVE_MOVE_KV_CACHE.set(True)
        if str(server_args.speculative_algorithm).upper() == "DSPARK":
            from sglang_gdn_cache.cpu.block_drafts import allow_dspark

            allow_dspark()

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("EAGLE", "NEXTN", "NGRAM", "DFLASH", "DSPARK")

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == ATTENTION_BACKEND

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return ATTENTION_BACKEND

    def get_speculative_worker_cls(self, algorithm: str) -> None:
        """Keep SGLang's worker, and install its stand-ins in this last hook before its import."""
        from sglang_gdn_cache.cpu.install import install_speculation

        install_speculation()
        if algorithm in ("DFLASH", "DSPARK"):
            from sglang_gdn_cache.cpu import block_drafts

            block_drafts.install()

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        from sglang_gdn_cache.cpu.draft_tree import verify_locations

        return verify_locations

    def get_default_attention_backend(self) -> str:
        return ATTENTION_BACKEND

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def init_backend(self) -> None:
        from sglang_gdn_cache.cpu.install import install_runtime

        install_runtime()

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang.srt.runtime_context import get_exec

        from sglang_gdn_cache.cpu import batch_invariant, replay_ring
        from sglang_gdn_cache.cpu.install import install_kernels, limit_pools

        install_kernels()
        if get_exec().mamba.enable_linear_replayssm_spec:
            replay_ring.install()
        if get_exec().deterministic.enable_deterministic_inference:
            batch_invariant.install()
        limit_pools(model)
