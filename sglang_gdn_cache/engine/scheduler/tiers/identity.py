"""A name for everything besides the tokens that decides a stored state's bytes.

A model's name or path will not do: weights are replaced under both.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch
from sglang.srt.environ import envs
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import (
    get_exec,
    get_lora,
    get_memory,
    get_model,
    get_parallel,
    get_spec,
)

from sglang_gdn_cache.engine.seams import uses
from sglang_gdn_cache.engine.version import SUPPORTED

_BLOCK_BYTES = 1 << 16
_BLOCKS_AT_ONCE = 256
_INCIDENTAL = ("_name_or_path", "transformers_version")

Weights = Iterable[tuple[str, torch.Tensor]]


class Identity:
    """Build it at start-up: it reads the adapters and the files that may later be replaced."""

    def __init__(self, cache: UnifiedRadixCache, updater: SchedulerWeightUpdaterManager) -> None:
        self._cache, self._updater = cache, updater
        self._pools = cast(HostPoolGroup, cache.host_pool_group)
        self.target: ModelRunner = updater.tp_worker.model_runner
        self.adapters: list[LoRARef] = list(get_lora().lora_paths or ())
        """Their ids come from their paths. An adapter that is loaded later gets a random id."""
        self._adapter_digests = {
            each.lora_id: _digest_of_adapter(self.target.lora_manager.loras[each.lora_id])
            for each in self.adapters
        }
        scales = get_model().quantization_param_path
        self._kv_scales = scales and Path(scales).read_text()

    @property
    def is_settled(self) -> bool:
        """False while memory is released, or while a trainer may write the weights unannounced."""
        return self._updater._session is None and not self._updater.offload_tags

    @uses(SchedulerWeightUpdaterManager, "_select_runners")
    def compute(self) -> str:
        """Digest every weight of the target and its drafts. All ranks must call this together."""
        group, model = self._pools, get_model()
        states = cast(MambaPoolHost, group.get_pool(PoolName.MAMBA))
        # A draft's KV is stored beside the target's.
        runners = [runner for _, runner in self._updater._select_runners()]
        weights = (weight for runner in runners for weight in _weights_of(runner.model, states))
        facts = {
            "weights": self.of_each_rank(digest_of_weights(weights, self.target.device)),
            "adapters": self._adapter_digests,
            "adapted": sorted(get_lora().lora_target_modules or ()),
            "drafts": [_config_of(runner) for runner in runners if runner is not self.target],
            "forward": [model.quantization, model.model_impl, model.training_free_loop],
            "kv scales": self._kv_scales,
            "formats": [each.host_pool.storage_format_tag for each in group.entries],
            "state shapes": [states.temporal_state_shape, states.conv_state_shapes],
            # A platform's kernels choose the order of bytes within a page.
            "platform": [self.target.device, envs.SGLANG_AITER_KV_CACHE_LAYOUT.get(), SUPPORTED],
            **self.settings(),
        }
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]

    def settings(self) -> dict[str, object]:
        """The facts that the old identity had too. `adoption` needs these exactly as they are."""
        group, dtype = self._pools, self.target.model_config.dtype
        return {
            "config": _config_of(self.target),
            "dtypes": [dtype, get_model().kv_cache_dtype, get_exec().mamba.mamba_ssm_dtype],
            "states": cast(MambaPoolHost, group.get_pool(PoolName.MAMBA)).temporal_dtype,
            "ranks": [get_parallel().tp_size, get_parallel().attn_tp_size],
            "speculation": get_spec().speculative_algorithm,
            "pools": [
                [each.name, pool.layout, pool.dtype, pool.page_size, pool.size_per_token]
                for each in group.entries
                for pool in [each.host_pool]
            ],
        }

    def of_each_rank(self, own: str) -> list[str]:
        cache = self._cache
        gathered = [own] * cache.tp_world_size
        if cache.tp_world_size > 1:
            torch.distributed.all_gather_object(gathered, own, group=cache.tp_group)
        return gathered


def _weights_of(model: torch.nn.Module, states: MambaPoolHost) -> Weights:
    """The parameters, and for a model with side pools of state also its saved buffers.

    Qwen4 has its n-gram hash and its table's scale there. Other models' stores are named without.
    """
    has_more = states.slot_state_buffers and not get_memory().enable_unified_memory
    return model.state_dict().items() if has_more else model.named_parameters()


def digest_of_weights(weights: Weights, device: str = "cpu") -> str:
    """Each block is hashed on `device`, so only 8 bytes of every 64 KiB cross to the host.

    A block's hash is the sum of its 32-bit words, each times a random 64-bit factor of its own
    position. Any change, a move included, keeps that sum with a chance of at most 2**-33.
    """
    digest, noise = hashlib.sha256(), hashlib.shake_256(b"gdn").digest(2 * _BLOCK_BYTES)
    factors = torch.frombuffer(bytearray(noise), dtype=torch.int64).to(device)
    for name, weight in weights:
        data = bytes_of(weight)
        whole = len(data) // _BLOCK_BYTES * _BLOCK_BYTES
        digest.update(repr((name, weight.dtype, *weight.shape)).encode())
        digest.update(data[whole:].cpu().numpy().data)
        if whole:
            blocks = data[:whole].view(-1, _BLOCK_BYTES).view(torch.int32)
            sums = [(some.to(device) * factors).sum(1) for some in blocks.split(_BLOCKS_AT_ONCE)]
            digest.update(torch.cat(sums).cpu().numpy().data)
    return digest.hexdigest()


def bytes_of(weight: torch.Tensor) -> torch.Tensor:
    """A flat view, or a copy if it could not otherwise be read as 64-bit words."""
    data = weight.detach().contiguous().view(-1).view(torch.uint8)
    return data.clone() if data.storage_offset() % torch.int64.itemsize else data


def _config_of(runner: ModelRunner) -> dict[str, object]:
    config = runner.model_config.hf_config.to_dict()
    return {name: value for name, value in config.items() if name not in _INCIDENTAL}


def _digest_of_adapter(adapter: LoRAAdapter) -> list[object]:
    """Digest what SGLang has loaded, since the adapter's path may be a hub id."""
    tables = [layer.weights for layer in adapter.layers]
    tables += adapter.embedding_layers, adapter.added_tokens_embeddings
    weights = ((name, table[name]) for table in tables for name in sorted(table))
    return [adapter.scaling, digest_of_weights(weights)]
