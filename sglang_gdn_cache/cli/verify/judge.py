"""Holds a hit's logprobs to those of cold runs over the same tokens.

Every run is scored on the same given tokens, so it does not matter that sampled ones would part.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, median
from typing import Any

from sglang_gdn_cache.cli.remote import RemoteError
from sglang_gdn_cache.cli.verify.checkpoints import Hit
from sglang_gdn_cache.cli.verify.endpoint import (
    IMPOSSIBLE,
    Endpoint,
    Logprobs,
    Row,
    Tokens,
    fresh_salt,
)

# In nats. Cold runs often agree to the bit, while a hit rounds at other points than they do.
FLOORS = {"float32": 0.002, "float16": 0.03, "bfloat16": 0.15, "quantised": 0.3}
_SPELLINGS = {"float": "float32", "half": "float16", "bf16": "bfloat16"}
_SPREADS = 3
"""How many times the spread of the cold runs a hit may lie from them."""
_MOST_FLOORS = 4
"""A limit of more floors than this would let a wrong state pass."""
_COMPARED_TOKENS = 5
# The tokens of another request that goes ahead of each cold run, in the same batch.
_NEIGHBOURS = 0, 53, 420


class Result(StrEnum):
    """From the best to the worst."""

    SOUND = "sound"
    UNSTABLE = "unstable"
    WRONG = "wrong"


@dataclass(frozen=True)
class Judgement:
    result: Result
    difference: float
    """Between the hit and the cold runs."""
    spread: float
    """Among the cold runs."""
    limit: float


def precision_of(info: Mapping[str, Any]) -> str:
    """The coarsest format that a server names. A dtype of `auto` is nearly always bf16."""
    named = [
        info["dtype"].replace("auto", "bfloat16"),
        info["kv_cache_dtype"],
        info["mamba_ssm_dtype"],
    ]
    formats = [_SPELLINGS.get(name, name) for name in named if name not in (None, "auto")]
    if info["quantization"] or not FLOORS.keys() >= set(formats):
        return "quantised"
    return max(formats, key=FLOORS.__getitem__)


def distance(a: Logprobs, b: Logprobs) -> float:
    """The mean difference in nats, over each position's likeliest tokens in `a`.

    A token that `b` does not list is at most as likely as the last one that it does.
    """
    return fmean(
        abs(logprob - theirs.get(token, min(logprob, *theirs.values())))
        for ours, theirs in zip(a, b, strict=True)
        for token, logprob in itertools.islice(ours.items(), _COMPARED_TOKENS)
    )


def judge(hit: Hit, cold_runs: Callable[[Tokens], list[Logprobs]], floor: float) -> Judgement:
    """One tail that agrees clears a hit. One that does not is no proof, so then all are judged.

    In a mixture of experts, rounding alone now and then sends a token to another expert.
    """
    differences, spreads = [], []
    for tail, logprobs in hit.scored:
        colds = cold_runs(tail)
        differences.append(median(distance(cold, logprobs) for cold in colds))
        spreads.append(max(distance(a, b) for a, b in itertools.combinations(colds, 2)))
        if (
            len(differences) == 1
            and _weigh(differences[0], spreads[0], floor).result is Result.SOUND
        ):
            break
    return _weigh(median(differences), median(spreads), floor)


def run_cold(server: Endpoint, prefix: Tokens, tail: Tokens) -> list[Logprobs]:
    """Score `tail` with nothing cached, in batches of several sizes."""
    runs = []
    for length in _NEIGHBOURS:
        filler = list(itertools.islice(itertools.cycle(tail), length))
        ahead = [Row(filler, tail, fresh_salt())] if filler else []
        reply = server.score([*ahead, Row(prefix, tail, fresh_salt())])[-1]
        if reply.cached:
            raise RemoteError(
                f"A request with a new cache_salt found {reply.cached} tokens cached, so no run "
                "is cold. Does a proxy drop the field?"
            )
        if any(max(top.values()) == IMPOSSIBLE for top in reply.logprobs):
            raise RemoteError("The server's logprobs are not numbers, even with nothing cached.")
        runs.append(reply.logprobs)
    return runs


def _weigh(difference: float, spread: float, floor: float) -> Judgement:
    limit = max(floor, _SPREADS * spread)
    if difference > limit:
        return Judgement(Result.WRONG, difference, spread, limit)
    result = Result.UNSTABLE if limit > _MOST_FLOORS * floor else Result.SOUND
    return Judgement(result, difference, spread, limit)
