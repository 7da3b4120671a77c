"""Wrappers of SGLang's weight updates, after which nothing cached before may be used again.

They run on a stock and a patched SGLang alike, and pass straight through for any cache but ours.
"""

import logging
from collections.abc import Callable

from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache

from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity
from sglang_gdn_cache.engine.seams.tier_shapes import UpdatedScheduler, Updater, WeightCheck

logger = logging.getLogger(__name__)

Original = Callable[..., object]


def loaded(original: Original, scheduler: UpdatedScheduler) -> None:
    """By now the target, its draft and its adapters are loaded, and every host pool is there."""
    original(scheduler)
    cache = scheduler.tree_cache
    if isinstance(cache, GdnRadixCache) and cache.host is not None:
        cache.storage.start(Identity(cache, scheduler.weight_updater), cache.settings.adopt_store)


def update(original: Original, updater: Updater, recv_req: object) -> object:
    """The outcome is ignored: a failed update may have written some weights, or on some ranks."""
    try:
        return original(updater, recv_req)
    finally:
        if isinstance(cache := updater.scheduler.tree_cache, GdnRadixCache):
            _forget_old_weights(cache, updater)


def update_in_session(original: Original, updater: Updater, recv_req: object) -> object:
    """SGLang rejects such a call outside a session, and then writes nothing."""
    if updater._session is None:
        return original(updater, recv_req)
    return update(original, updater, recv_req)


def check(original: Original, updater: Updater, recv_req: WeightCheck) -> object:
    """One action of `/weights_checker` overwrites the weights with noise."""
    if recv_req.action != "reset_tensors":
        return original(updater, recv_req)
    return update(original, updater, recv_req)


def _forget_old_weights(cache: GdnRadixCache, updater: Updater) -> None:
    generations = cache.generations
    if not (generations.is_used or generations.number):
        cache.storage.flushed()  # The tree is empty, as it is if SGLang has just flushed it.
        return
    # Pipeline stages need not agree on whether they are idle.
    if cache.pp_size == 1 and updater.is_fully_idle(
        ignore_waiting=updater.scheduler.pause_state.paused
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
        cache.storage.weights_changed()
        cache.manager.weights_changed(cache.requests.running)
        clear_mm_embedding_cache()
