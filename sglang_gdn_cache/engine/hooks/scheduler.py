"""The scheduler-side wrappers, which make the calls that a patched SGLang makes itself.

Each passes straight through for any cache but ours.
"""

from collections.abc import Callable

from sglang.srt.managers.schedule_batch import _MambaRadixCacheV2TrackEntry

from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.seams.shapes import Batch, Req, Scheduler

Original = Callable[..., object]

_NO_TRACKING = _MambaRadixCacheV2TrackEntry(track_mask=False, track_position=-1, track_seqlen=-1)


def prefill_adder_class(original: Original, scheduler: Scheduler) -> object:
    if isinstance(scheduler.tree_cache, GdnRadixCache):
        return scheduler.tree_cache.get_prefill_adder_class()
    return original(scheduler)


def no_tracking(original: Original, batch: Batch, req: Req) -> object:
    return _NO_TRACKING if isinstance(batch.tree_cache, GdnRadixCache) else original(batch, req)


def run_batch(
    original: Original, scheduler: Scheduler, batch: Batch, *args: object, **kwargs: object
) -> object:
    cache = scheduler.tree_cache
    if not isinstance(cache, GdnRadixCache):
        return original(scheduler, batch, *args, **kwargs)
    if not cache.states.fences.launched:
        # The schedule stream is final only once the loop runs.
        cache.attach_streams(scheduler.schedule_stream, scheduler.forward_stream)
    cache.before_launch(batch)
    result = original(scheduler, batch, *args, **kwargs)
    cache.after_launch(batch)
    return result


def process_batch_result(
    original: Original, scheduler: Scheduler, batch: Batch, result: object
) -> object:
    cache = scheduler.tree_cache
    if not isinstance(cache, GdnRadixCache):
        return original(scheduler, batch, result)
    cache.before_result(batch)
    outcome = original(scheduler, batch, result)
    cache.after_result(batch)
    return outcome
