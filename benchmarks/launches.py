"""The device operations that saves add to a linear layer's prefill. It needs no GPU.

SGLang's own GDN back end runs on CPU tensors. Each launch of a Triton or FlashInfer kernel is
counted in place of being run, and so is each torch operation that is not a view or an allocation.
The cases have one to seven saves in each of one to eight rows. For a prefill graph, the Python
calls of a replay are counted too.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import Autotuner, JITFunction

from sglang_gdn_cache.kernels import snapshot_table, snapshots, triton_snapshots
from testbed.linear_layers import CHUNK, MOST_ROWS, Ends, Layers, Setup, linear_layers

KERNELS = ("triton", "flashinfer")
SAVES, ROWS = range(1, 8), range(1, MOST_ROWS + 1)
# In a row's first chunk, on the grid, and off it.
DEPTHS = (290, 2, 128, 37, 65, 200, 299)
LENGTH = 300
FEW_LAYERS, MANY_LAYERS = 1, 3


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = 0

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations += not (function.is_view or "empty" in function.__name__)
        return result

    def launch(self, *_, **__) -> None:
        self.operations += 1

    def upload(self, values, device, dtype):
        self.launch()
        return torch.tensor(values, dtype=dtype)

    def flashinfer(self, *, v, output, output_state, **_):
        self.launch()
        return torch.empty_like(v) if output is None else output, output_state


@contextmanager
def counting(setup: Setup) -> Iterator[tuple[Layers, Counter]]:
    counter = Counter()
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(JITFunction, "run", counter.launch),
            mock.patch.object(Autotuner, "run", counter.launch),
            mock.patch.object(snapshots, "_kernels", lambda _: triton_snapshots),
            mock.patch.object(snapshot_table, "_staged", counter.upload),
            mock.patch.object(torch.cpu, "device", nullcontext, create=True),
        ):
            stack.enter_context(patch)
        yield stack.enter_context(linear_layers(setup, counter.flashinfer)), counter


def eager(setup: Setup, rows: int, ends: Ends = (), tracked: dict | None = None) -> int:
    """The operations of one eager forward."""
    with counting(setup) as (layers, counter):
        lengths = [LENGTH] * rows
        batch, inputs = layers.batch(lengths, tracked), layers.inputs(sum(lengths))
        with layers.saving(lengths, ends), counter:
            layers.backend.init_forward_metadata(batch)
            layers.run(batch, inputs)
        return counter.operations


def python_calls_of_a_replay(setup: Setup, rows: int, ends: Ends) -> int:
    """Count the Python calls for a graph's linear layers, which only refill their tables."""
    with counting(setup) as (layers, _):
        lengths, calls = [LENGTH] * rows, itertools.count()
        batch = layers.batch(lengths)
        tables = layers.backend.init_prefill_graph_metadata(batch)
        layers.run(batch, layers.inputs(sum(lengths)))
        # `saving` raises unless every layer was captured with its snapshots.
        with layers.saving(lengths, ends):
            sys.setprofile(lambda _, event, __: event.endswith("call") and next(calls))
            layers.backend.refresh_prefill_graph_metadata(tables, batch)
            sys.setprofile(None)
        return next(calls)


def per_layer(count: Callable[[Setup], int], **options) -> tuple[int, int]:
    """Return the part of `count` that each layer adds, and the part that a forward adds once."""
    few, many = (count(Setup(layers=n, **options)) for n in (FEW_LAYERS, MANY_LAYERS))
    each = -((few - many) // (MANY_LAYERS - FEW_LAYERS))
    return each, few - FEW_LAYERS * each


def spread(saves: int, rows: int) -> list[tuple[int, int]]:
    return [(row, depth) for row in range(rows) for depth in sorted(DEPTHS[:saves])]


def measure_kernel(kernel: str, rows: int, deterministic: bool = False) -> Iterator[dict]:
    options = {"kernel": kernel, "deterministic": deterministic, "slots": 2 + rows * 8 + MOST_ROWS}
    layer, forward = per_layer(lambda setup: eager(setup, rows), **options)
    tracked = dict.fromkeys(range(rows), 2 * CHUNK)
    stock, _ = per_layer(lambda setup: eager(setup, rows, tracked=tracked), **options)
    for saves in SAVES:
        ends = spread(saves, rows)
        ours = per_layer(lambda setup, ends=ends: eager(setup, rows, ends), **options)
        yield {
            "kernel": kernel,
            "deterministic": deterministic,
            "rows": rows,
            "saves_per_row": saves,
            "layer_without_saves": layer,
            "added_per_layer": ours[0] - layer,
            "added_per_forward": ours[1] - forward,
            "stocks_one_snapshot_adds_per_layer": stock - layer,
        }


def measure(row_counts=ROWS) -> dict:
    ways = [*((kernel, False) for kernel in KERNELS), ("triton", True)]
    cases = [
        case
        for (kernel, deterministic), rows in itertools.product(ways, row_counts)
        for case in measure_kernel(kernel, rows, deterministic)
    ]
    rows = max(row_counts)
    ends = spread(max(SAVES), rows)
    python_calls_of_a_replay(Setup(), rows, ends)  # The first call fills caches.
    calls, once = per_layer(lambda setup: python_calls_of_a_replay(setup, rows, ends))
    return {
        "added_per_layer": {
            kernel: max(case["added_per_layer"] for case in cases if case["kernel"] == kernel)
            for kernel in KERNELS
        },
        "graph": {"python_calls_per_layer": calls, "python_calls_per_replay": once},
        "cases": cases,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print every case as JSON")
    args = parser.parse_args()
    report = measure()
    if args.json:
        print(json.dumps(report, indent=2))
        return
    corners = [
        case
        for case in report["cases"]
        if case["rows"] in (ROWS[0], ROWS[-1]) and case["saves_per_row"] in (SAVES[0], SAVES[-1])
    ]
    headers = {key: key.replace("_", "\n") for key in corners[0]}
    print(tabulate(corners, headers))
    print(f"\nThe most that saves add to a layer: {report['added_per_layer']}")
    print(f"Python calls for each layer of a graph: {report['graph']['python_calls_per_layer']}")


if __name__ == "__main__":
    main()
