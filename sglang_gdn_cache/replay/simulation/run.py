"""One contestant's replay of one trace at one memory size."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import msgspec
import torch
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_unified_radix_cache
from sglang.srt.runtime_context import (
    get_context,
    get_exec,
    get_memory,
    get_schedule,
    get_server_args,
)

from sglang_gdn_cache.core.placement.exact import Placement
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.resolution import REQUIRED
from sglang_gdn_cache.engine.scheduler.startup import create_cache
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.results import Outcome, Setup
from sglang_gdn_cache.replay.search.contestants import Contestant
from sglang_gdn_cache.replay.simulation.fleet import Fleet
from sglang_gdn_cache.replay.simulation.gdn_server import GdnServer
from sglang_gdn_cache.replay.simulation.host import counted_host_pools, wait_for_blocking_writes
from sglang_gdn_cache.replay.simulation.loads import ClosedLoop, Load, OpenLoop
from sglang_gdn_cache.replay.simulation.pools import Pools, build_pools
from sglang_gdn_cache.replay.simulation.server import StockServer
from sglang_gdn_cache.replay.traces.trace import Trace

# What SGLang resolves for a hybrid model, which a replay does not load.
_RESOLVED = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "uses_mamba_radix_cache": True,
    "mamba_radix_cache_strategy": "extra_buffer",
    "_mamba_cache_chunk_size": Placement().snapshot_interval,
}
_HOST = {
    "enable_hierarchical_cache": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
}
_MAX_RUNNING = 2048
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def replay(
    trace: Trace,
    setup: Setup,
    memory: int,
    contestant: Contestant,
    progress: Callable[[float], object] = lambda done: None,
    arena: bool = False,
) -> Outcome:
    contestant = setup.launch(contestant)
    if refused := refusal(setup, contestant):
        raise ReplayError(f"SGLang refuses {refused}.")
    _map_large_blocks()
    server = partial(_build_server, setup, memory, contestant.options is not None, arena)
    with _configured(setup, contestant):
        if setup.agents:
            closed = ClosedLoop(trace, setup, progress)
            return closed.run(server(closed))
        load = OpenLoop(trace, setup, progress)
        if contestant.router is None:
            return load.run(server(load))
        servers = [server(load) for _ in range(setup.replicas)]
        return load.run(Fleet(load, servers, contestant.router))


def refusal(setup: Setup, contestant: Contestant) -> str | None:
    """What SGLang would refuse in this launch, if anything."""
    arguments = contestant.arguments
    if arguments.get("enable_unified_memory") and setup.drafts and setup.has_host:
        return "--enable-unified-memory beside both speculation and a host tier"
    if arguments.get("mamba_radix_cache_strategy") == "no_buffer" and setup.page_size > 1:
        return "no_buffer with a --page-size above 1"
    return None


def _build_server(setup: Setup, memory: int, ours: bool, arena: bool, load: Load) -> StockServer:
    # Rows are as wide as the longest request, so there are no more than could be used.
    rows = min(get_schedule().max_running_requests or _MAX_RUNNING, load.most_running())
    longest = max(request.prompt_len + request.output_len for request in load.trace)
    pools = build_pools(setup, memory, rows, longest, arena)
    if setup.has_host:
        with counted_host_pools(setup, pools, load.transferred):
            cache = _build_cache(pools, setup, ours)
        wait_for_blocking_writes(cache, load.transferred)
    else:
        cache = _build_cache(pools, setup, ours)
    return (GdnServer if ours else StockServer)(load, pools, cache)


def _map_large_blocks() -> None:
    """Each chunk's insert copies the prefix so far, and glibc's heap would keep every copy.

    None fits the hole that the last one left. Blocks that are mapped apart leave no holes.
    """
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def _configured(setup: Setup, contestant: Contestant) -> Iterator[None]:
    ours = contestant.options is not None
    sizes = {"chunked_prefill_size": setup.chunk_tokens, "page_size": setup.page_size}
    arguments = _RESOLVED | sizes | (_HOST if setup.has_host else {}) | contestant.arguments
    with (
        mock.patch.dict(os.environ, contestant.environment),
        # Pinning needs an accelerator's driver, and SGLang does not always ask first.
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        # SGLang would keep every cache that has a host tier until the process ends.
        mock.patch.object(atexit, "register"),
        get_context().override_server_args(**arguments | (REQUIRED if ours else {})) as given,
        torch.inference_mode(),
    ):
        settings.set_enabled(ours)
        if ours:
            seams.install()
            # The override reads as SGLang's resolution, and our sizing asks what the operator gave.
            for name, value in (sizes | contestant.arguments).items():
                msgspec.Struct.__setattr__(given, name, value)
            for name, value in contestant.changed_options().items():
                os.environ[settings.variable_of(name)] = str(value)
        yield


def _build_cache(pools: Pools, setup: Setup, ours: bool) -> object:
    mamba = get_exec().mamba
    params = CacheInitParams(
        disable=False,
        req_to_token_pool=pools.requests,
        token_to_kv_pool_allocator=pools.allocator,
        page_size=setup.page_size,
        eviction_policy=get_memory().radix_eviction_policy,
        enable_mamba_extra_buffer=mamba.enable_mamba_extra_buffer,
        enable_mamba_extra_buffer_lazy=mamba.enable_mamba_extra_buffer_lazy,
        chunked_prefill_size=setup.chunk_tokens,
        # Only the Python core can show a router the host's KV without touching it.
        tree_core_backend="python" if setup.has_host and setup.replicas > 1 else None,
    )
    context = TreeCacheBuildContext(
        server_args=get_server_args(),
        params=params,
        is_hybrid_swa=False,
        is_hybrid_ssm=True,
        enable_hierarchical_cache=setup.has_host,
        disable_radix_cache=False,
        tp_worker=SimpleNamespace(register_hicache_layer_transfer_counter=lambda counter: None),
        model_config=cast(Any, None),
        tp_size=1,
        tp_rank=0,
        tp_group=None,
    )
    return create_cache(context) if ours else create_unified_radix_cache(context)
