"""Wrappers of SGLang's weight updates, after which nothing cached before may be used again.

Each passes straight through for any cache but ours.
"""

import logging
from collections.abc import Callable
from typing import cast

from sglang.srt.managers.io_struct import CheckWeightsReqInput
from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import (
    SchedulerWeightUpdaterManager as Updater,
)

from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.tiers.cache import TieredCache
from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity
from sglang_gdn_cache.engine.seams import uses, wraps

logger = logging.getLogger(__name__)

Original = Callable[..., object]


@wraps(Scheduler, "init_weight_updater")
def loaded(original: Original, scheduler: Scheduler) -> None:
    """Give storage the identity of the target, its draft and its adapters, now all are loaded."""
    original(scheduler)
    if isinstance(cache := scheduler.tree_cache, TieredCache):
        cache.storage.start(Identity(cache, scheduler.weight_updater), cache.settings.adopt_store)


@wraps(Updater, "update_weights_from_disk", "update_weights_from_ipc", "begin_weight_update")
def update(original: Original, updater: Updater, recv_req: object) -> object:
    """Drop what the old weights computed, whether or not SGLang flushes.

    The outcome is ignored: a failed update may have written some weights, or on some ranks.
    """
    try:
        return original(updater, recv_req)
    finally:
        if isinstance(cache := cast(Scheduler, updater.scheduler).tree_cache, GdnRadixCache):
            _forget_old_weights(cache, updater)


@wraps(Updater, "update_weights_from_tensor", "update_weights_from_distributed")
@wraps(Updater, "plugin_weight_update", "end_weight_update")
@uses(Updater, "_session")
def update_in_session(original: Original, updater: Updater, recv_req: object) -> object:
    """Treat a call as an update if a session is open. SGLang rejects it otherwise."""
    if updater._session is None:
        return original(updater, recv_req)
    return update(original, updater, recv_req)


@wraps(Updater, "check_weights")
def check(original: Original, updater: Updater, recv_req: CheckWeightsReqInput) -> object:
    """Treat as an update the action of `/weights_checker` that overwrites the weights."""
    if recv_req.action != "reset_tensors":
        return original(updater, recv_req)
    return update(original, updater, recv_req)


def _forget_old_weights(cache: GdnRadixCache, updater: Updater) -> None:
    generations = cache.generations
    storage = cache.storage if isinstance(cache, TieredCache) else None
    if not (generations.is_used or generations.number):
        if storage is not None:  # The tree is empty, as it is if SGLang has just flushed it.
            storage.flushed()
        return
    # Pipeline stages need not agree on whether they are idle.
    if cache.pp_size == 1 and updater.is_fully_idle(
        ignore_waiting=cast(Scheduler, updater.scheduler).pause_state.paused
    ):
        updater.flush_cache(empty_cache=False)
    if generations.is_used:
        logger.info(
            "GDN cache: the weights changed while requests or transfers were under way. What was "
            "cached is dropped, and the %d running requests will save nothing.%s",
            len(cache.requests.running),
            " Storage is off until the next flush." * cache.enable_storage,
        )
        generations.begin(generations.number + 1)
        if storage is not None:
            storage.weights_changed()
        cache.manager.weights_changed(cache.requests.running)
        clear_mm_embedding_cache()
