"""Chunks of guesses leave the 99th percentile of the time between tokens alone."""

import random

import numpy as np
import pytest

from sglang_gdn_cache.core.pace import Pace


def stalls(prefills_per_step, size, guesses):
    """The prefill tokens before each step's tokens, and the chunks of guesses that never end."""
    pace, rng, waits, chunks = Pace(), random.Random(0), [], 0
    for _ in range(20_000):
        waited = 0
        if rng.random() < prefills_per_step:
            pace.stalled(waited := rng.randint(size, 2 * size))
        elif guesses and (waited := pace.chunk_size(decoding=True)):
            pace.stalled(None)
            chunks += 1
        pace.decoded()
        waits.append(waited)
    return np.percentile(waits[2000:], 99), chunks


@pytest.mark.parametrize("size", [70, 1000])
@pytest.mark.parametrize("prefills_per_step", [0, 0.003, 0.007, 0.02, 0.1])
def test_chunks_go_on_and_do_not_lengthen_the_tail(prefills_per_step, size):
    with_guesses, chunks = stalls(prefills_per_step, size, guesses=True)
    without, _ = stalls(prefills_per_step, size, guesses=False)
    assert with_guesses <= without and chunks > 20


def test_an_idle_server_takes_longer_chunks_at_once():
    pace = Pace()
    pace.stalled(None)
    assert (pace.chunk_size(decoding=False), pace.chunk_size(decoding=True)) == (1024, 0)
