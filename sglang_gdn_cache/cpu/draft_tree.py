"""Stand-ins for the kernels that lay out and accept a tree of speculative drafts.

Node 0 of a row is its last accepted token. SGLang links the nodes by first child and next
sibling, with -1 for none. Most of these fill their arguments, as the kernels do.
"""

import torch
from torch import Tensor


def parents_from_links(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    parents = []
    for children, siblings in zip(first_child.tolist(), next_sibling.tolist(), strict=True):
        row = [0] * len(children)
        for node, child in enumerate(children):
            while child != -1:
                row[child] = node
                child = siblings[child]
        parents.append(row)
    return torch.tensor(parents)


def link_from_mask(
    mask: Tensor,
    seq_lens: Tensor,
    positions: Tensor,
    index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    rows: int,
    nodes: int,
) -> None:
    """Link a tree from its mask, where `mask[row, i, j]` means that j is i or an ancestor of i."""
    ancestors = mask.view(rows, nodes, nodes).tril(-1)
    positions.view(rows, nodes).copy_(ancestors.sum(-1) + seq_lens[:, None])
    index.view(-1).copy_(torch.arange(rows * nodes))
    all_parents = torch.where(ancestors, torch.arange(nodes), -1).amax(-1).tolist()
    for row, parents in enumerate(all_parents):
        children, siblings = [-1] * nodes, [-1] * nodes
        for node, parent in reversed(list(enumerate(parents))):
            if parent >= 0:
                siblings[node], children[parent] = children[parent], node
        first_child.view(rows, nodes)[row] = torch.tensor(children)
        next_sibling.view(rows, nodes)[row] = torch.tensor(siblings)


def build(
    parent_list: Tensor,
    selected: Tensor,
    seq_lens: Tensor,
    full_mask: Tensor,
    positions: Tensor,
    index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    branches: int,
    steps: int,
    nodes: int,
    mask_mode: int,
) -> None:
    """Link a draft model's selected candidates, which come in groups of `branches` siblings."""
    if mask_mode != 0:
        raise NotImplementedError("The CPU platform builds full tree masks only.")
    rows = len(seq_lens)
    mask = torch.eye(nodes, dtype=torch.bool).repeat(rows, 1, 1)
    start = 0
    for row, (candidates, length) in enumerate(
        zip(selected.tolist(), seq_lens.tolist(), strict=True)
    ):
        for node, candidate in enumerate(candidates, 1):
            group = candidate // branches
            parent = candidates.index(int(parent_list[row, group])) + 1 if group else 0
            mask[row, node] |= mask[row, parent]
        end = start + nodes * (length + nodes)
        full_mask[start:end].view(nodes, -1)[:, length:] = mask[row]
        start = end
    link_from_mask(mask, seq_lens, positions, index, first_child, next_sibling, rows, nodes)


def accept_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrieve_index: Tensor,
    retrieve_next_token: Tensor,
    retrieve_next_sibling: Tensor,
    target_predict: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Walk down each tree for as long as a child holds the token that the model chose."""
    chosen = target_predict.flatten().tolist()
    trees = (candidates, retrieve_index, retrieve_next_token, retrieve_next_sibling)
    for row, (tokens, index, children, siblings) in enumerate(
        zip(*(x.tolist() for x in trees), strict=True)
    ):
        node = 0
        for depth in range(accept_index.shape[1]):
            token = chosen[index[node]]
            predicts[index[node]] = token
            accept_index[row, depth] = index[node]
            accept_token_num[row] = depth
            node = children[node]
            while node != -1 and tokens[node] != token:
                node = siblings[node]
            if node == -1:
                break
    return predicts, accept_index, accept_token_num


def keep_top_k(probs: Tensor, top_k: Tensor) -> Tensor:
    last = (top_k.long().clamp(max=probs.shape[-1]) - 1)[:, None]
    return _renormalise(probs, probs.sort(descending=True).values.gather(-1, last))


def keep_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    ranked = probs.sort(descending=True).values
    last = (ranked.cumsum(-1)[:, :-1] < top_p[:, None]).sum(-1, keepdim=True)
    return _renormalise(probs, ranked.gather(-1, last))


def _renormalise(probs: Tensor, smallest: Tensor) -> Tensor:
    kept = probs * (probs >= smallest)
    return kept / kept.sum(-1, keepdim=True)


def accept_sampled(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_probs: Tensor,
    uniform_samples: Tensor,
    **_: object,
) -> None:
    """Draw a token at every node, then accept as if greedy, which keeps the distribution."""
    cumulative = target_probs.cumsum(-1)
    drawn = torch.searchsorted(
        cumulative, uniform_samples[..., None] * cumulative[..., -1:], right=True
    )
    links = (retrive_index, retrive_next_token, retrive_next_sibling)
    accept_greedy(predicts, accept_index, accept_token_num, candidates, *links, drawn)


def last_accepted(tokens: Tensor, counts: Tensor, out: Tensor, width: int, rows: int) -> None:
    out.copy_(tokens.flatten()[torch.arange(rows) * width + counts - 1])


def verify_locations(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    draft_token_num: int,
    **_: object,
) -> Tensor:
    columns = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], columns].flatten().long()


def draft_locations(
    rows: Tensor,
    req_to_token: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    branches: int,
    steps: int,
    **_: None,
) -> None:
    out.copy_(verify_locations(rows, req_to_token, seq_lens, branches * steps))


def leading_locations(counts: Tensor, locations: Tensor, out: Tensor) -> None:
    windows = locations.view(len(counts), -1)
    leading = windows[torch.arange(windows.shape[1]) < counts[:, None]]
    out[: len(leading)] = leading


def accepted_locations(accept_index: Tensor, locations: Tensor, out: Tensor, size: int) -> None:
    accepted = locations[accept_index[accept_index >= 0]]
    out[: len(accepted)] = accepted


def assign_locations(
    rows: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, locations: Tensor, _: int
) -> None:
    spans = locations.split((ends - starts).tolist())
    for row, start, span in zip(rows.tolist(), starts.tolist(), spans, strict=True):
        req_to_token[row, start : start + len(span)] = span


def gather_rows(rows: Tensor, *buffers: Tensor | None) -> list[Tensor | None]:
    return [None if buffer is None else buffer[rows] for buffer in buffers]
