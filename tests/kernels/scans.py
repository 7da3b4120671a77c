"""The check of snapshots that are taken inside SGLang's own back end.

Outputs and live states must have stock's bits, and conv windows must be exact. Against a recurrence
in fp64, each state may err at most 1.25 times as much as stock's own snapshot.
"""

from contextlib import contextmanager, nullcontext
from itertools import accumulate, pairwise
from unittest import mock

import torch

from testbed.linear_layers import CHUNK, FIRST_SPARE_SLOT, TAPS, linear_layers

MOST_OVER_STOCK = 1.25
BUCKET = 256
# The lengths of a batch's rows, and each snapshot's row and tokens.
ONE_SAVE = [70], [(0, 65)]
FIRST_CHUNK_ONLY = [9, 70], [(0, 2), (1, 63)]
MIXED = [150, 1, 70, 1], [(0, 1), (0, 3), (0, 64), (0, 127), (0, 131), (0, 149), (2, 2), (2, 69)]
ON_THE_GRID = [130, 1, 70], [(0, 64), (0, 128), (2, 64)]
MORE_THAN_LANES = [80], [(0, depth) for depth in range(58, 69)]
CASES = [ONE_SAVE, FIRST_CHUNK_ONLY, MIXED, MORE_THAN_LANES]


def recurrence(state, k, v, g, beta):
    """The gated delta rule as it is defined: the state before each token, and after the last."""
    states = [state.double()]
    k, v, g, beta = (x.double() for x in (k, v, g, beta))
    k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    k = k.repeat_interleave(v.shape[1] // k.shape[1], 1)
    for key, value, decay, strength in zip(k, v, g.exp(), beta, strict=True):
        state = states[-1] * decay[:, None, None]
        written = (value - (state @ key[..., None])[..., 0]) * strength[:, None]
        states.append(state + written[..., None] * key[:, None])
    return states


def flashinfer_stand_in(*, k, v, g, beta, initial_state, cu_seqlens, output_state, **asked):
    """Writes the chunk states that FlashInfer documents, from SGLang's rounded, normalised keys."""
    every, checkpoints = asked["checkpoint_every_n_tokens"], asked["state_checkpoints"]
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        span = slice(start, end)
        states = recurrence(initial_state[row], k[span], v[span], g[span].log(), beta[span])
        output_state[row] = states[-1]
        if every:
            first, last = asked["checkpoint_cu_starts"][row : row + 2].tolist()
            for i, state in zip(range(first, last), states[every::every], strict=True):
                checkpoints[i] = state
    return v * 2, output_state


def eager(layers, lengths, ends, inputs, tracked=None, watch=nullcontext):
    batch = layers.batch(lengths, tracked)
    with layers.saving(lengths, ends), watch():
        layers.backend.init_forward_metadata(batch)
        return layers.run(batch, inputs)


def graphed(capture):
    """A forward that replays a graph. `capture` records a function, and returns what replays it."""

    def forward(layers, lengths, ends, inputs, watch=nullcontext):
        pools = layers.windows.clone(), layers.states.clone()
        static, outputs = layers.inputs(BUCKET), []
        tables = layers.backend.init_prefill_graph_metadata(whole := layers.batch([BUCKET]))
        replay = capture(lambda: outputs.append(layers.run(whole, static)))
        # An earlier replay, whose longer table must leave nothing behind.
        for each, wanted in ([BUCKET], [(0, 64), (0, 128), (0, 192)]), (lengths, ends):
            layers.windows[:], layers.states[:] = pools
            for buffer, x in zip(static, inputs, strict=True):
                buffer[: len(x)] = x
            batch = layers.batch(each)
            with layers.saving(each, wanted), watch():
                layers.backend.refresh_prefill_graph_metadata(tables, batch)
                replay()
        return [output[:, : sum(lengths)] for output in outputs[-1]]

    return forward


@contextmanager
def scan_inputs(layers):
    """Collects each layer's k, v, g and beta."""
    kernel, seen = layers.backend.kernel_dispatcher.extend_kernel, []

    def extend(q, *inputs, scan=kernel.extend, **options):
        seen.append([x[0].clone() for x in inputs])
        return scan(q, *inputs, **options)

    with mock.patch.object(kernel, "extend", extend):
        yield seen


def error(found, wanted):
    return float((found.double() - wanted).norm() / wanted.norm())


def check_snapshots(setup, lengths, ends, forward=eager, taken=None, flashinfer=None):
    """Check the snapshots at `ends`, and return their worst error over that of stock's snapshot.

    `taken` plants a fault: the snapshots are taken there, but still judged at `ends`.
    """
    firsts, spare = [0, *accumulate(lengths)], slice(FIRST_SPARE_SLOT, FIRST_SPARE_SLOT + len(ends))
    with linear_layers(setup, flashinfer) as layers:
        inputs = layers.inputs(sum(lengths))
        windows, states = layers.windows.clone(), layers.states.clone()

        def outcome(forward, lengths, ends, inputs, **options):
            layers.windows[:], layers.states[:] = windows, states
            layers.windows[:, spare] = layers.states[:, spare] = torch.nan
            outputs = forward(layers, lengths, ends, [x.clone() for x in inputs], **options)
            return torch.stack(outputs), layers.windows.clone(), layers.states.clone()

        with scan_inputs(layers) as scanned:
            stock = outcome(eager, lengths, [], inputs)
        ours = outcome(forward, lengths, taken or ends, inputs)
        assert torch.equal(ours[0], stock[0]), "the outputs lack stock's bits"
        for found, wanted in zip(ours[1:], stock[1:], strict=True):
            wanted[:, spare] = found[:, spare]
            assert torch.equal(found, wanted), "another slot lacks stock's bits"

        # Stock's snapshot of the longest row, at its greatest depth on the grid.
        row = lengths.index(max(lengths))
        depth = (lengths[row] - 1) // CHUNK * CHUNK
        tracked = outcome(tracking(row, depth), lengths, [], inputs)[2][:, FIRST_SPARE_SLOT]

        def truth(layer, row, depth):
            span = slice(firsts[row], firsts[row] + depth)
            return recurrence(states[layer, 1 + row], *(x[span] for x in scanned[layer]))[-1]

        worst = 0
        for layer in range(setup.layers):
            stock_error = error(tracked[layer], truth(layer, row, depth))
            for slot, (each, tokens) in enumerate(ends, FIRST_SPARE_SLOT):
                newer = inputs[0][firsts[each] : firsts[each] + tokens].T
                window = torch.cat((windows[layer, 1 + each], newer), 1)[:, -TAPS:]
                ratio = error(ours[2][layer, slot], truth(layer, each, tokens)) / stock_error
                assert ratio <= MOST_OVER_STOCK, f"a state errs {ratio:.2f} times stock's"
                assert torch.equal(ours[1][layer, slot], window), "a window is wrong"
                worst = max(worst, ratio)
        for slot, (each, tokens) in enumerate(ends if setup.deterministic else (), spare.start):
            exact = outcome(tracking(each, tokens), lengths, [], inputs)[2][:, FIRST_SPARE_SLOT]
            assert torch.equal(ours[2][:, slot], exact), "a state lacks the scan's own bits"
    return worst


def tracking(row, depth):
    """A forward in which one row takes SGLang's own snapshot."""
    return lambda *arguments: eager(*arguments, tracked={row: depth})


def one_token_short(ends):
    (row, tokens), *others = reversed(ends)
    return [*reversed(others), (row, tokens - 1)]
