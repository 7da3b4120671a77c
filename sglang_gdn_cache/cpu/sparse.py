"""Stand-ins for the kernels of Qwen4's sparse attention (QSA).

SGLang's own torch paths for the selection and the attention loop over the tokens in Python.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def gather_keys(
    compressed: Tensor, token_slots: Tensor, offsets: Tensor, total: int, most: int, ratio: int
) -> Tensor:
    """Pack each row's index keys. A block's key lies at its first token's KV slot over `ratio`."""
    firsts = [
        slots[::ratio][:blocks]
        for slots, blocks in zip(token_slots, offsets.diff().tolist(), strict=True)
    ]
    return compressed[torch.cat(firsts) // ratio]


def best_blocks(logits: Tensor, row_starts: Tensor, row_ends: Tensor, topk: int) -> Tensor:
    """Return each token's best blocks, counted from its row's start and padded with -1."""
    starts, ends, columns = row_starts[:, None], row_ends[:, None], torch.arange(logits.shape[1])
    visible = logits.masked_fill((columns < starts) | (columns >= ends), -torch.inf)
    scores, blocks = visible.topk(min(topk, len(columns)))
    found = (blocks - starts).masked_fill(scores.isneginf(), -1).int()
    return torch.nn.functional.pad(found, (0, topk - found.shape[1]), value=-1)


def attend(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, scale: float) -> Tensor:
    """Attend from each token to the KV slots in its row of `slots`, which -1 pads."""
    chosen = torch.zeros(len(keys) + 1, dtype=torch.bool)
    chosen[slots] = True
    # Number the slots that any token reads. The padding falls in a last column, which is dropped.
    used, columns = chosen[:-1].nonzero()[:, 0], chosen.cumsum(0) - 1
    mask = torch.zeros(len(q), len(used) + 1, dtype=torch.bool).scatter_(1, columns[slots], True)
    q, k, v = (x.to(q.dtype).transpose(0, 1)[None] for x in (q, keys[used], values[used]))
    out = scaled_dot_product_attention(q, k, v, mask[:, :-1], scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)
