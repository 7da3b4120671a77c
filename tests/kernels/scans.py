"""Holds `Segments` to a scan kernel that has the signature of SGLang's `extend`."""

from itertools import accumulate

import torch

from sglang_gdn_cache.kernels.segments import Segments

# The lengths of a batch's rows, and each snapshot's row and tokens.
CASES = [
    ([70], [(0, 65)]),
    ([150, 1, 0, 9], [(0, 131), (3, 2), (0, 1), (3, 3), (0, 64), (0, 149)]),
]


def check_segments(scan, lengths, ends, taken=None, width=16, dtype=torch.float32, device="cpu"):
    """`taken` plants other depths than `ends`."""
    torch.manual_seed(0)
    total, firsts = sum(lengths), [0, *accumulate(lengths)]
    qkv = [torch.randn(1, total, heads, width).to(device, dtype) for heads in (2, 2, 4)]
    inputs = [*qkv, *(torch.rand(1, total, 4).to(device) * scale for scale in (-0.01, 1))]
    start = torch.randn(16, 4, width, width).to(device)
    live, slots = (torch.arange(len(each)).to(device) for each in (lengths, ends))
    live, slots = live.int() + 1, slots + 8

    def whole(row, tokens):
        states, span = start.clone(), slice(firsts[row], firsts[row] + tokens)
        where = {"cache_indices": live[row, None], "query_start_loc": live.new_tensor([0, tokens])}
        return scan(*(x[:, span] for x in inputs), ssm_states=states, **where)[0], states[row + 1]

    def kernel(pieces, rows, segment):
        tables = {"chunk_indices": segment.chunk_indices, "chunk_offsets": segment.chunk_offsets}
        where = {"cache_indices": rows, "query_start_loc": segment.starts}
        return scan(*pieces, ssm_states=pool, **where, **tables)[0]

    pool = start.clone()
    output = Segments(lengths, taken or ends, slots).scan(kernel, inputs, pool, live, pool)
    rows = [row for row, length in enumerate(lengths) if length]
    outputs, states = zip(*(whole(row, lengths[row]) for row in rows), strict=True)
    found = output, pool[live[rows]], pool[slots]
    saved = [whole(*end)[1] for end in ends]
    wanted = torch.cat(outputs, 1), torch.stack(states), torch.stack(saved)
    tolerance = 1e-4 if dtype is torch.float32 else 5e-2
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
