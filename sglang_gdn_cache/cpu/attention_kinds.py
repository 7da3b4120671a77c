"""Full attention for padded batches, and for latent keys."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

from sglang_gdn_cache.cpu.attention import TorchAttention, attend


class PaddedAttention(TorchAttention):
    """Attention that skips the rows and tokens with which `--attn-dp-size` pads a batch."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(self, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = super().forward_extend(q[: sum(self._queries)], *args, **kwargs)
        return F.pad(out, (0, 0, 0, len(q) - len(out)))

    forward_decode = forward_extend


class LatentAttention(TorchAttention):
    """MLA in its absorbed form: all heads share one key, whose leading part is the value."""

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
    ) -> Tensor:
        if save_kv_cache:
            loc = KVWriteLoc.for_batch(forward_batch)
            self.kv_layers.layer(layer.layer_id).store(layer, loc, k, v)
        keys = self.kv_layers.read(layer.layer_id).key()
        out = [
            attend(rows, latents, latents, layer.scaling, mask)
            for rows, latents, mask in zip(
                q.split(self._queries), (keys[i] for i in self._kv_ids), self._masks, strict=True
            )
        ]
        return torch.cat(out)[..., : layer.v_head_dim].flatten(1)

    forward_decode = forward_extend
