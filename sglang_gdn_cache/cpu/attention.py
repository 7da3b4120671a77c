"""Full attention in torch.

SGLang's own torch back end recomputes the rows of a cached prefix, which hides what a hit
saves, and it knows neither unified memory's virtual ids nor speculative trees.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Bounds the size of a causal mask over a long prefix.
_QUERY_BLOCK = 256


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Attend from a sequence's last tokens, causally unless a mask is given.

    All three inputs are (tokens, heads, dim).
    """
    if len(q) == 1:
        # The query heads that share a key head are rows of one product.
        grouped = q.view(1, k.shape[1], -1, q.shape[-1])
        keys, values = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(q.shape)
    prefix = len(k) - len(q)
    if mask is None and prefix:
        blocks = []
        for block in q.split(_QUERY_BLOCK):
            end = prefix + len(block)
            causal = torch.zeros(len(block), end, dtype=q.dtype)
            causal[:, prefix:].fill_(-torch.inf).triu_(1)
            blocks.append(attend(block, k[:end], v[:end], scale, causal))
            prefix = end
        return torch.cat(blocks)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1)


class TorchAttention(TorchNativeAttnBackend):
    def init_forward_metadata(self, forward_batch: Any) -> None:
        lengths = forward_batch.seq_lens.tolist()
        self._masks: list[Tensor | None] = [None] * len(lengths)
        if forward_batch.forward_mode.is_decode_or_idle():
            self._queries = [1] * len(lengths)
        elif forward_batch.forward_mode.is_target_verify():
            drafts = forward_batch.spec_info.draft_token_num
            self._queries = [drafts] * len(lengths)
            lengths = [length + drafts for length in lengths]
            if (tree := forward_batch.spec_info.custom_mask) is not None:
                sizes = [drafts * length for length in lengths]
                self._masks = [mask.view(drafts, -1) for mask in tree[: sum(sizes)].split(sizes)]
        else:
            self._queries = forward_batch.extend_seq_lens.tolist()
        self._kv_ids = [
            self._physical(self.req_to_token_pool.req_to_token[row, :length].long())
            for row, length in zip(forward_batch.req_pool_indices.tolist(), lengths, strict=True)
        ]

    def _physical(self, ids: Tensor) -> Tensor:
        if self.runner_ids.is_translating:
            return self.runner_ids.ids_in(IdSpaceKind.FULL, ids)
        return ids

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
    ) -> Tensor:
        if layer.is_cross_attention or (layer.sliding_window_size or -1) > -1:
            raise NotImplementedError("The CPU platform has no cross or sliding attention.")
        if save_kv_cache:
            loc = KVWriteLoc.for_batch(forward_batch)
            self.kv_layers.layer(layer.layer_id).store(layer, loc, k, v)
        cache = self.kv_layers.read(layer.layer_id)
        keys, values = cache.key(), cache.value()
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        masks = self._masks
        if layer.attn_type is AttentionType.ENCODER_ONLY:  # A draft block is not causal.
            masks = [torch.ones(1, 1, dtype=torch.bool)] * len(masks)
        out = [
            attend(
                rows, keys.index_select(0, ids), values.index_select(0, ids), layer.scaling, mask
            )
            for rows, ids, mask in zip(q.split(self._queries), self._kv_ids, masks, strict=True)
        ]
        return torch.cat(out).flatten(1)

    forward_decode = forward_extend


class TorchDraftAttention:
    """One back end for each decode step of a draft model."""

    def __init__(self, runner: Any, branches: int, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        self._shape = (-1, branches, steps)
        self.attn_backends = [TorchAttention(runner) for _ in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.attn_backends[0].init_forward_metadata(forward_batch)
        prefixes = self.attn_backends[0]._kv_ids
        drafts = forward_batch.out_cache_loc.view(self._shape)
        for step, backend in enumerate(self.attn_backends):
            backend._kv_ids = [
                torch.cat((prefix, branch[: step + 1]))
                for prefix, branches in zip(prefixes, drafts, strict=True)
                for branch in branches
            ]
            backend._queries = [1] * len(backend._kv_ids)
            backend._masks = [None] * len(backend._kv_ids)
