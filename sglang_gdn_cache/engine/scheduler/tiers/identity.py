"""A name for everything besides the tokens that decides a stored state's bytes.

A model's name or path will not do: weights are replaced under both.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel, get_spec

from sglang_gdn_cache.engine.seams.tier_shapes import Adapters, HostCache, LoadedRunner, StatePool

_BLOCK_BYTES = 4096
_INCIDENTAL = ("_name_or_path", "transformers_version")


class Identity:
    def __init__(self, cache: HostCache, runner: LoadedRunner) -> None:
        self._cache, self._runner = cache, runner
        adapters: Adapters = get_lora().lora_paths
        # The ids of these come from their paths. One that is loaded later gets a random id.
        self._adapters = {
            each.lora_id: _digest_of_adapter(Path(each.lora_path)) for each in adapters or ()
        }

    def compute(self) -> str:
        """It reads every weight, and all ranks must call it together."""
        cache, config = self._cache, self._runner.model_config
        weights = [digest_of_weights(self._runner.model.parameters())] * cache.tp_world_size
        if cache.tp_world_size > 1:
            torch.distributed.all_gather_object(weights, weights[0], group=cache.tp_group)
        facts = {
            "weights": weights,
            "adapters": self._adapters,
            "config": {k: v for k, v in config.hf_config.to_dict().items() if k not in _INCIDENTAL},
            "dtypes": [config.dtype, get_model().kv_cache_dtype, get_exec().mamba.mamba_ssm_dtype],
            "states": cast(
                StatePool, cache.host_pool_group.get_pool(PoolName.MAMBA)
            ).temporal_dtype,
            "ranks": [get_parallel().tp_size, get_parallel().attn_tp_size],
            "speculation": get_spec().speculative_algorithm,
            "pools": [
                [each.name, pool.layout, pool.dtype, pool.page_size, pool.size_per_token]
                for each in cache.host_pool_group.entries
                for pool in [each.host_pool]
            ],
        }
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def digest_of_weights(weights: Iterable[torch.Tensor]) -> str:
    """Each block is summed where it lies, so that only a small part crosses to the host."""
    digest = hashlib.sha256()
    for weight in weights:
        data = weight.detach().contiguous().view(-1).view(torch.uint8)
        if data.storage_offset() % torch.int64.itemsize:
            data = data.clone()
        whole = len(data) // _BLOCK_BYTES * _BLOCK_BYTES
        digest.update(repr((weight.dtype, *weight.shape)).encode())
        digest.update(data[whole:].cpu().numpy().data)
        if whole:
            sums = data[:whole].view(-1, _BLOCK_BYTES).view(torch.int64).sum(1)
            digest.update(sums.cpu().numpy().data)
    return digest.hexdigest()


def _digest_of_adapter(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.glob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
