"""What a server with --enable-metrics says of its slots."""

import time
from collections import Counter, defaultdict

import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sglang_gdn_cache.harness.server import Server, ServerError

_SETTLE_SECONDS = 30


def samples(server: Server, name: str) -> list[Sample]:
    response = requests.get(f"{server.url}/metrics", timeout=60)
    response.raise_for_status()
    families = text_string_to_metric_families(response.text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def settle(server: Server) -> None:
    """A reply leaves before its step's metrics are written; this waits for the scheduler."""
    requests.get(f"{server.url}/server_info", timeout=60).raise_for_status()


def total(server: Server, name: str) -> int:
    """A counter, summed over its labels."""
    return int(sum(sample.value for sample in samples(server, name)))


def require_no_leak(server: Server, pool: int | None) -> None:
    """Wait until each of the `pool` slots is free or a checkpoint, as when a server is idle.

    Unified memory has no fixed number of them.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        ranks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for sample in samples(server, "sglang:gdn_cache_slots"):
            role = sample.labels.pop("role")
            ranks[str(sample.labels)][role] = int(sample.value)
        roles = list(ranks.values())
        if roles and all(
            each["free"] + each["checkpoint"] == each.total() == (pool or each.total())
            for each in roles
        ):
            return
        if time.monotonic() > deadline:
            raise ServerError(f"An idle server with {pool} slots has {roles}. See {server.log}.")
        time.sleep(0.05)
