"""How many requests a server decodes at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sglang_gdn_cache.harness.client import Client
from sglang_gdn_cache.harness.reference import Reference
from sglang_gdn_cache.harness.server import Server

_PROMPT, _REPLY = 100, 128


@dataclass(frozen=True)
class Capacity:
    at_once: int
    retractions: int
    last_first_token_seconds: float
    tokens_per_second: float
    worst_error: float


def measure_capacity(server: Server, reference: Reference, requests: int) -> Capacity:
    """Stream `requests` replies together, and count those that grow at the same moment."""
    server.flush()
    client = Client(server)
    prompts = [client.tokens(_PROMPT) for _ in range(requests)]

    def arrivals(prompt: list[int]) -> list[float]:
        chunks = client.stream(prompt, _REPLY, sampling={"stream_interval": 16})
        return [time.perf_counter() for _ in chunks]

    start = time.perf_counter()
    with ThreadPoolExecutor(requests) as pool:
        streams = list(pool.map(arrivals, prompts))
    seconds = time.perf_counter() - start
    # Only the first half of a stream counts, so that one whose last chunk is delivered late
    # does not overlap the request that took its place.
    spans = [(times[0], times[len(times) // 2]) for times in streams]
    return Capacity(
        at_once=max(sum(first <= now <= last for first, last in spans) for now, _ in spans),
        retractions=sum(reply["meta_info"]["num_retractions"] for _, reply in client.answers),
        last_first_token_seconds=max(first for first, _ in spans) - start,
        tokens_per_second=sum(len(reply["output_ids"]) for _, reply in client.answers) / seconds,
        worst_error=client.worst_error(reference),
    )
