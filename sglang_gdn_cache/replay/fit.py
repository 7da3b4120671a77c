"""Fits the cost model to a running server, by timing prompts that it has never seen."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from statistics import median

import numpy as np
import requests

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.simulation.costs import Costs

_REPEATS = 3
_DECODE_STEPS = 32
# These ids are ordinary tokens in any tokenizer.
_TOKEN_IDS = range(32, 256)
_TIMEOUT_SECONDS = 600

Measured = tuple[Sequence[float], float]
"""One timing: how many of each unit of cost (steps, tokens and so on), and the seconds taken."""


class Probe:
    def __init__(
        self, url: str, api_key: str | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._url, self._session, self._clock = url, requests.Session(), clock
        if api_key:
            self._session.headers["Authorization"] = f"Bearer {api_key}"

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> float:
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling}
        start = self._clock()
        try:
            reply = self._session.post(f"{self._url}/generate", json=body, timeout=_TIMEOUT_SECONDS)
        except requests.RequestException as error:
            raise ReplayError(f"No answer from {self._url}: {error}") from error
        if not reply.ok:
            raise ReplayError(f"{self._url} answered {reply.status_code}: {reply.text[:300]!r}")
        return self._clock() - start


def fit(probe: Probe, tokens: int, batch: int, chunk: int) -> Costs:
    """Time the server behind `probe`, and return the costs that best explain the timings.

    `tokens` is the longest prompt to time, `batch` the most requests at once, and `chunk` the
    server's --chunked-prefill-size.
    """
    probe.seconds([_fresh(min(tokens, chunk))], 2)
    step, token, pair = non_negative_fit(list(_prefills(probe, tokens, chunk)))
    costs = Costs(prefill_step=step, prefill_token=token, prefill_pair=pair)
    step, request, context = non_negative_fit(list(_decodes(probe, tokens, batch)))
    return replace(costs, decode_step=step, decode_request=request, decode_context_token=context)


def non_negative_fit(measured: Sequence[Measured]) -> list[float]:
    """The price of each unit, none below zero, with the least squared relative error."""
    units = np.array([[count / seconds for count in counts] for counts, seconds in measured])
    scales = units.max(axis=0)
    columns, fits = range(len(scales)), []
    for chosen in (list(c) for size in columns for c in combinations(columns, size + 1)):
        prices = np.zeros(len(scales))
        prices[chosen] = np.linalg.lstsq((units / scales)[:, chosen], np.ones(len(units)))[0]
        if prices.min() >= 0:
            fits.append((np.square(units / scales @ prices - 1).sum(), (prices / scales).tolist()))
    return list(min(fits)[1])


def _prefills(probe: Probe, tokens: int, chunk: int) -> Iterator[Measured]:
    for length in (tokens // 64, tokens // 16, tokens // 4, tokens // 2, tokens):
        seconds = median(probe.seconds([_fresh(length)], 1) for _ in range(_REPEATS))
        yield (-(-length // chunk), length, length * length / 2), seconds


def _decodes(probe: Probe, tokens: int, batch: int) -> Iterator[Measured]:
    """Time decode steps, as a long reply's time less a short one's on cached prompts."""
    for count in sorted({1, (batch + 1) // 2, batch}):
        for length in (tokens // 16, tokens // 2):
            prompts = [_fresh(length) for _ in range(count)]
            probe.seconds(prompts, 2)
            seconds = median(
                probe.seconds(prompts, 2 + _DECODE_STEPS) - probe.seconds(prompts, 2)
                for _ in range(_REPEATS)
            )
            if seconds <= 0:
                raise ReplayError(
                    "A longer reply took no longer than a short one. Fit a server that is "
                    "otherwise idle, and lower --batch or --tokens until the prompts stay cached."
                )
            yield (1, count, count * length), seconds / _DECODE_STEPS


def _fresh(length: int) -> list[int]:
    return random.choices(_TOKEN_IDS, k=length)
