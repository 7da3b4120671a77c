"""The wrappers of the scheduler's loop. Each passes straight through for any cache but ours."""

from collections.abc import Callable

from sglang.srt.managers import schedule_batch
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler

from sglang_gdn_cache.engine.scheduler.admission import GdnPrefillAdder
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.seams import uses, wraps

Original = Callable[..., object]


@wraps(Scheduler, "get_prefill_adder_class")
def prefill_adder_class(original: Original, scheduler: Scheduler) -> object:
    """Admit requests with our adder, which pins a hit, cuts a prefill and makes requests wait."""
    is_ours = isinstance(scheduler.tree_cache, GdnRadixCache)
    return GdnPrefillAdder if is_ours else original(scheduler)


@wraps(ScheduleBatch, "_mamba_radix_cache_v2_req_prepare_for_extend")
@uses(schedule_batch, "_MambaRadixCacheV2TrackEntry")
def no_tracking(original: Original, batch: ScheduleBatch, req: Req) -> object:
    """Take none of stock's snapshots, which go to tracking slots that requests no longer hold."""
    if not isinstance(batch.tree_cache, GdnRadixCache):
        return original(batch, req)
    return schedule_batch._MambaRadixCacheV2TrackEntry(
        track_mask=False, track_position=-1, track_seqlen=-1
    )


@wraps(Scheduler, "run_batch")
def run_batch(
    original: Original, scheduler: Scheduler, batch: ScheduleBatch, *args: object, **kwargs: object
) -> object:
    """Reserve and restore just before a launch, and freeze the promoted slots just after it."""
    cache = scheduler.tree_cache
    if not isinstance(cache, GdnRadixCache):
        return original(scheduler, batch, *args, **kwargs)
    if not cache.states.fences.launched:
        # The schedule stream is final only once the loop runs.
        cache.states.attach_streams(scheduler.schedule_stream, scheduler.forward_stream)
    cache.before_launch(batch)
    result = original(scheduler, batch, *args, **kwargs)
    cache.after_launch(batch)
    return result


@wraps(Scheduler, "abort_request")
def abort_request(original: Original, scheduler: Scheduler, recv_req: AbortReq) -> object:
    """Tell the core of an abort before the next launch, which would run past the reply's end."""
    outcome = original(scheduler, recv_req)
    if isinstance(cache := scheduler.tree_cache, GdnRadixCache):
        cache.after_abort()
    return outcome


@wraps(Scheduler, "process_batch_result")
def process_batch_result(
    original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: object
) -> object:
    """End a step's pins, and publish its decode saves, when its result is processed."""
    cache = scheduler.tree_cache
    if not isinstance(cache, GdnRadixCache):
        return original(scheduler, batch, result)
    cache.before_result()
    outcome = original(scheduler, batch, result)
    cache.after_result()
    return outcome
