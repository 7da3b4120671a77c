"""The server settings that a replay compares, each with the flags that would launch it."""

import itertools
import shlex
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG, Settings, flag_of

Arguments = dict[str, Any]


class Router(StrEnum):
    ROUND_ROBIN = "round_robin"
    KV = "kv"
    CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Contestant:
    arguments: Arguments = field(default_factory=dict)
    """SGLang's server arguments that differ from their defaults."""
    environment: dict[str, str] = field(default_factory=dict)
    options: Settings | None = None
    """Our cache's options; None for stock."""
    router: Router | None = None
    """The router that chooses among the replicas, if there are several."""

    def plus(self, **arguments: Any) -> "Contestant":
        """Return this setting with other `arguments`. None stands for SGLang's default."""
        joined = sorted((self.arguments | arguments).items())
        return replace(self, arguments={name: value for name, value in joined if value is not None})

    def changed_options(self) -> dict[str, Any]:
        defaults = vars(Settings())
        given = vars(self.options) if self.options else {}
        return {name: value for name, value in given.items() if value != defaults[name]}

    def flags(self) -> list[str]:
        flags = [] if self.options is None else [ENABLE_FLAG]
        for name, value in self.changed_options().items():
            flags += [flag_of(name), str(value)]
        for name, value in self.arguments.items():
            flags += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        return flags

    def __str__(self) -> str:
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return shlex.join([*variables, *self.flags()])


UNIFIED: Arguments = {"enable_unified_memory": True}
_FEWEST_SLOTS: Arguments = {"mamba_radix_cache_strategy": "extra_buffer_lazy"}
_EAGER: Arguments = {"hybrid_cache_checkpoints_level": 3}
_STATE_COST: Arguments = {"radix_eviction_policy": "state_cost"}
_NO_DECODE_LOCK = {"SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": "1"}

SPLIT, TUNED, CAPPED = "gdn_split", "stock_tuned", "stock_capped"
_TUNED = Contestant(_FEWEST_SLOTS | _EAGER | _STATE_COST | UNIFIED, _NO_DECODE_LOCK)
CONTESTANTS = {
    "gdn": Contestant(options=Settings()),
    "stock": Contestant(),
    TUNED: _TUNED,
    CAPPED: _TUNED.plus(schedule_policy="lpm"),
    "gdn_greedy_dual": Contestant(options=Settings(eviction="greedy-dual")),
    "gdn_lru": Contestant(options=Settings(eviction="lru")),
    "gdn_unified": Contestant(UNIFIED, options=Settings()),
    SPLIT: Contestant(options=Settings()),
}
"""Each contestant's setting. Those of SPLIT, TUNED and CAPPED are where their searches start."""
DEFAULT = ("gdn", "stock", TUNED)


def with_routers(contestants: dict[str, Contestant]) -> dict[str, Contestant]:
    """Pair each contestant with each router, as `name/router`.

    Stock publishes no checkpoints, so it is not paired with the `checkpoints` router.
    """
    return {
        f"{name}/{router}": replace(contestant, router=router)
        for name, contestant in contestants.items()
        for router in Router
        if router is not Router.CHECKPOINTS or contestant.options is not None
    }


def stock_settings() -> list[Contestant]:
    """Return the 25 settings that `--tune` tries, as far as SGLang would launch them.

    They are stock's defaults, and every combination of these without the decode lock:

    - `extra_buffer_lazy` at checkpoint level 2 or 3, or `no_buffer`;
    - unified memory, or a --mamba-full-memory-ratio of 0.1, 0.25 or 0.5;
    - `lru` or `state_cost` eviction.
    """
    no_buffer = {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}
    strategies = [_FEWEST_SLOTS, _FEWEST_SLOTS | _EAGER, no_buffer]
    splits = [UNIFIED, *({"mamba_full_memory_ratio": ratio} for ratio in (0.1, 0.25, 0.5))]
    return [CONTESTANTS["stock"]] + [
        Contestant(strategy | split | eviction, _NO_DECODE_LOCK)
        for strategy, split, eviction in itertools.product(strategies, splits, [{}, _STATE_COST])
    ]
