"""One contestant's replay of one trace at one memory size."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_unified_radix_cache
from sglang.srt.runtime_context import get_context, get_exec, get_memory, get_server_args

from sglang_gdn_cache.core.placement import Placement
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.resolution import REQUIRED
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.replay.contestants import Contestant
from sglang_gdn_cache.replay.gdn_server import GdnServer
from sglang_gdn_cache.replay.pools import Pools, build_pools
from sglang_gdn_cache.replay.results import Outcome, Setup
from sglang_gdn_cache.replay.server import StockServer
from sglang_gdn_cache.replay.trace import Trace

# What SGLang resolves for a hybrid model, which a replay does not load.
_RESOLVED = {
    "device": "cpu",
    "page_size": 1,
    "attention_backend": "torch_native",
    "uses_mamba_radix_cache": True,
    "mamba_radix_cache_strategy": "extra_buffer",
    "_mamba_cache_chunk_size": Placement().snapshot_interval,
}
_MAX_RUNNING = 2048


def replay(
    trace: Trace,
    setup: Setup,
    memory: int,
    contestant: Contestant,
    progress: Callable[[], object] = lambda: None,
    arena: bool = False,
) -> Outcome:
    ours = contestant.eviction is not None
    with _configured(setup, contestant):
        # Rows are as wide as the longest request, so there are no more than could be used.
        rows = min(_MAX_RUNNING, 2 * setup.timing.peak_requests(trace) + 8)
        longest = max(request.prompt_len + request.output_len for request in trace)
        pools = build_pools(setup.geometry, memory, rows, longest, arena)
        cache = _build_cache(pools, setup, ours)
        server = (GdnServer if ours else StockServer)(trace, pools, cache, setup.timing)
        return server.run(progress)


@contextmanager
def _configured(setup: Setup, contestant: Contestant) -> Iterator[None]:
    ours = contestant.eviction is not None
    arguments = _RESOLVED | {"chunked_prefill_size": setup.chunk_tokens} | contestant.arguments
    with (
        mock.patch.dict(os.environ, contestant.environment),
        # Pinning needs an accelerator's driver, and SGLang does not always ask first.
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        get_context().override_server_args(**arguments | (REQUIRED if ours else {})),
        torch.inference_mode(),
    ):
        settings.set_enabled(ours)
        if ours:
            seams.install()
            os.environ[settings.variable_of("eviction")] = str(contestant.eviction)
        yield


def _build_cache(pools: Pools, setup: Setup, ours: bool) -> GdnRadixCache:
    mamba = get_exec().mamba
    params = CacheInitParams(
        disable=False,
        req_to_token_pool=pools.requests,
        token_to_kv_pool_allocator=pools.allocator,
        page_size=1,
        eviction_policy=get_memory().radix_eviction_policy,
        enable_mamba_extra_buffer=mamba.enable_mamba_extra_buffer,
        enable_mamba_extra_buffer_lazy=mamba.enable_mamba_extra_buffer_lazy,
        chunked_prefill_size=setup.chunk_tokens,
    )
    context = TreeCacheBuildContext(
        server_args=get_server_args(),
        params=params,
        is_hybrid_swa=False,
        is_hybrid_ssm=True,
        enable_hierarchical_cache=False,
        disable_radix_cache=False,
        tp_worker=None,
        model_config=None,
        tp_size=1,
        tp_rank=0,
        tp_group=None,
    )
    return create_unified_radix_cache(context, cache_class=GdnRadixCache if ours else None)
