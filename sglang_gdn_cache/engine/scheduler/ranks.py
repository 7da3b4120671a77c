"""What keeps the ranks and stages of one server deciding alike."""

import time
from collections.abc import Callable, Mapping

import torch
from sglang.srt.distributed.pp_sync_window import PPSyncSendWindow
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG

_TAG = int.from_bytes(b"GdnC")

Facts = Mapping[str, object]


class Ranks:
    """A call may be a collective, so all ranks must make the same calls in the same order."""

    def __init__(self, groups: UnifiedRadixCache) -> None:
        self._groups = groups
        # A stage runs ahead of the next, so it waits for a send only once that must have arrived.
        self._sends = PPSyncSendWindow(groups.pp_sync_window + 1)

    @property
    def is_first(self) -> bool:
        groups = self._groups
        return not groups.pp_rank and (
            groups.tp_world_size == 1 or not torch.distributed.get_rank(groups.tp_group)
        )

    def first(self, number: float) -> float:
        """The `number` of the first stage's first rank."""
        groups, stage = self._groups, self._groups.pp_rank
        if groups.tp_world_size == 1 == groups.pp_size:
            return number
        tensor = torch.tensor([number], dtype=torch.float64)
        if stage:
            torch.distributed.recv(tensor, group=groups.pp_group, group_src=stage - 1, tag=_TAG)
        elif groups.tp_world_size > 1:
            torch.distributed.broadcast(tensor, group=groups.tp_group, group_src=0)
        if stage + 1 < groups.pp_size:
            send = torch.distributed.isend(
                tensor, group=groups.pp_group, group_dst=stage + 1, tag=_TAG
            )
            self._sends.add([send])
        return tensor.item()

    def next_round(self) -> None:
        """Let earlier sends complete. Call this at most once in a turn of the scheduler's loop."""
        self._sends.begin_round()

    def require_agreement(self, facts: Facts) -> None:
        """Raise ValueError on every rank, naming each difference, unless all have these `facts`."""
        groups = self._groups
        stage: list[Facts] = [facts] * groups.tp_world_size
        if groups.tp_world_size > 1:
            torch.distributed.all_gather_object(stage, facts, group=groups.tp_group)
        stages = [stage] * groups.pp_size
        if groups.pp_size > 1:
            torch.distributed.all_gather_object(stages, stage, group=groups.pp_group)
        if found := differences(stages):
            raise ValueError(
                f"{ENABLE_FLAG}: the ranks would place different checkpoints. {' '.join(found)} "
                "Give every node the same flags, variables, package and files."
            )


def differences(stages: list[list[Facts]]) -> list[str]:
    """A sentence for each fact on which some rank differs from the first."""
    named = {
        f"rank {rank}" + f" of stage {stage}" * (len(stages) > 1): facts
        for stage, ranks in enumerate(stages)
        for rank, facts in enumerate(ranks)
    }
    (first, expected), *others = named.items()
    found: dict[str, str] = {}
    for name, facts in others:
        for key in {**expected, **facts}:
            if facts.get(key) != expected.get(key):
                sides = f"{expected.get(key)!r} on {first} and {facts.get(key)!r} on {name}"
                found.setdefault(key, f"{key} is {sides}.")
    return list(found.values())


class SharedClock:
    """The clock port, which gives every rank the first rank's time."""

    def __init__(self, ranks: Ranks) -> None:
        self.source: Callable[[], float] = time.perf_counter
        self._ranks, self.is_first = ranks, ranks.is_first
        self.last = 0.0
        """The latest read, which any rank may look at alone."""
        self._stale = True

    def tick(self) -> None:
        """Note that time has passed, so that the next call of `now` reads the clock again."""
        self._stale = True

    def now(self) -> float:
        if self._stale:
            self.last, self._stale = self._ranks.first(self.source()), False
        return self.last

    def agree(self, seconds: float) -> float:
        return self._ranks.first(seconds)
