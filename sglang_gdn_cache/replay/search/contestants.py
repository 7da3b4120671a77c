"""The server settings that a replay compares, each with the flags that would launch it."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG, Settings, flag_of


class Router(StrEnum):
    ROUND_ROBIN = "round_robin"
    KV = "kv"
    CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Contestant:
    arguments: dict[str, Any] = field(default_factory=dict)
    """SGLang's server arguments that differ from their defaults."""
    environment: dict[str, str] = field(default_factory=dict)
    eviction: str | None = None
    """Our cache's policy; None for stock."""
    router: Router | None = None
    """The router that chooses among the replicas, if there are several."""

    def plus(self, **arguments: Any) -> "Contestant":
        return replace(self, arguments=self.arguments | arguments)

    def flags(self) -> list[str]:
        flags = [] if self.eviction is None else [ENABLE_FLAG]
        if self.eviction not in (None, Settings().eviction):
            flags += [flag_of("eviction"), str(self.eviction)]
        for name, value in self.arguments.items():
            flags += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        return flags

    def __str__(self) -> str:
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return shlex.join([*variables, *self.flags()])


_UNIFIED = {"enable_unified_memory": True}
_FEWEST_SLOTS = {"mamba_radix_cache_strategy": "extra_buffer_lazy"}
_STATE_COST = {"radix_eviction_policy": "state_cost"}
_NO_DECODE_LOCK = {"SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": "1"}

CONTESTANTS = {
    "gdn": Contestant(_UNIFIED, eviction="learned"),
    "stock": Contestant(),
    "stock_tuned": Contestant(_FEWEST_SLOTS | _UNIFIED | _STATE_COST, _NO_DECODE_LOCK),
    "gdn_greedy_dual": Contestant(_UNIFIED, eviction="greedy-dual"),
    "gdn_lru": Contestant(_UNIFIED, eviction="lru"),
    "gdn_split": Contestant(eviction="learned"),
}
DEFAULT = ("gdn", "stock", "stock_tuned")
CAPPED = "stock_capped"
"""`stock_tuned` with `lpm`, and the cap on running requests that is best for the load."""


def with_write_policies(contestants: Sequence[Contestant]) -> list[Contestant]:
    """Return `contestants`, and each of them with the host tier's two other write policies."""
    others = itertools.product(contestants, ("write_back", "write_through_selective"))
    return [*contestants, *(each.plus(hicache_write_policy=policy) for each, policy in others)]


def with_routers(contestants: dict[str, list[Contestant]]) -> dict[str, list[Contestant]]:
    """Pair each contestant with each router, as `name/router`.

    Stock publishes no checkpoints, so it is not paired with the `checkpoints` router.
    """
    return {
        f"{name}/{router}": [replace(each, router=router) for each in settings]
        for name, settings in contestants.items()
        for router in Router
        if router is not Router.CHECKPOINTS or settings[0].eviction is not None
    }


def stock_settings() -> list[Contestant]:
    """Return the 25 settings that `--tune` tries.

    They are stock's defaults, and every combination of these without the decode lock:

    - `extra_buffer_lazy` at checkpoint level 2 or 3, or `no_buffer`;
    - unified memory, or a --mamba-full-memory-ratio of 0.1, 0.25 or 0.5;
    - `lru` or `state_cost` eviction.
    """
    strategies: list[dict[str, Any]] = [
        _FEWEST_SLOTS,
        _FEWEST_SLOTS | {"hybrid_cache_checkpoints_level": 3},
        {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True},
    ]
    splits = [_UNIFIED, *({"mamba_full_memory_ratio": ratio} for ratio in (0.1, 0.25, 0.5))]
    evictions = [{}, _STATE_COST]
    return [CONTESTANTS["stock"]] + [
        Contestant(strategy | split | eviction, _NO_DECODE_LOCK)
        for strategy, split, eviction in itertools.product(strategies, splits, evictions)
    ]
