"""Model-less schedulers that take turns at a load, so that a drifting machine treats them alike."""

import logging
import multiprocessing
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.connection import Connection
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from tqdm import trange

CONTESTANTS: dict[str, dict[str, Any]] = {
    "stock": {"ours": False},
    # Like ours, and unlike the default, this publishes a checkpoint for each chunk of a prefill.
    "eager": {"ours": False, "hybrid_cache_checkpoints_level": 3},
    "ours": {"ours": True},
}
STOCK_SLOTS_PER_REQUEST = 3

Loaded = Callable[[str], AbstractContextManager[Any]]
"""From a contestant's name, a load whose `round()` returns that round's measures."""


def result_of(next_tokens: torch.Tensor) -> Any:
    output = LogitsProcessorOutput(next_token_logits=None)
    return GenerationBatchResult(logits_output=output, next_token_ids=next_tokens)


def take_turns(loaded: Loaded, rounds: int, title: str) -> dict[str, list[Any]]:
    """Each contestant's rounds. SGLang's settings belong to a process, so each has its own."""
    pipes = {}
    with ExitStack() as stack:
        for who in CONTESTANTS:
            pipes[who], far_end = multiprocessing.Pipe()
            context = multiprocessing.get_context("fork")
            process = context.Process(target=_serve_turns, args=(far_end, loaded, who))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.terminate)
            pipes[who].recv()  # A first round, which warms up.
        found: dict[str, list[Any]] = {who: [] for who in pipes}
        for turn in trange(rounds, desc=title, leave=False, disable=None):
            for who in random.Random(turn).sample(list(pipes), len(pipes)):
                pipes[who].send(True)
                found[who].append(pipes[who].recv())
    return found


def _serve_turns(pipe: Connection, loaded: Loaded, who: str) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with loaded(who) as load:
        pipe.send(load.round())
        while pipe.recv():
            pipe.send(load.round())
