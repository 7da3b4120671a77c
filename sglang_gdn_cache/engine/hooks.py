"""The scheduler-side seams. Each passes straight through for any cache but ours."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import _MambaRadixCacheV2TrackEntry
from sglang.srt.runtime_context import get_server_args

from sglang_gdn_cache.engine import settings
from sglang_gdn_cache.engine.admission import GdnPrefillAdder
from sglang_gdn_cache.engine.cache import GdnRadixCache
from sglang_gdn_cache.engine.startup import attach_streams

Original = Callable[..., Any]

_NO_TRACKING = _MambaRadixCacheV2TrackEntry(track_mask=False, track_position=-1, track_seqlen=-1)


def slots_per_request(original: Original, sizer: Any) -> Any:
    """A request holds one slot. Left to choose, we keep as many again for checkpoints."""
    if not settings.enabled():
        return original(sizer)
    return 2 if get_server_args().max_running_requests is None else 1


def prefill_adder_class(original: Original, scheduler: Any) -> Any:
    if isinstance(scheduler.tree_cache, GdnRadixCache):
        return GdnPrefillAdder
    return original(scheduler)


def no_tracking(original: Original, batch: Any, req: Any) -> Any:
    return _NO_TRACKING if isinstance(batch.tree_cache, GdnRadixCache) else original(batch, req)


def run_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    cache = scheduler.tree_cache
    if not isinstance(cache, GdnRadixCache):
        return original(scheduler, batch, *args, **kwargs)
    if not cache.worker.fences.launched:
        attach_streams(cache, scheduler)  # The schedule stream exists only once the loop runs.
    cache.steps.before_launch(batch)
    result = original(scheduler, batch, *args, **kwargs)
    cache.steps.after_launch()
    return result


def process_batch_result(original: Original, scheduler: Any, batch: Any, result: Any) -> Any:
    cache = scheduler.tree_cache
    if not isinstance(cache, GdnRadixCache):
        return original(scheduler, batch, result)
    cache.steps.before_result()
    outcome = original(scheduler, batch, result)
    cache.steps.after_result()
    cache.report_metrics()
    return outcome


def exact_snapshots(original: Original, kernel: Any) -> Any:
    return kernel.supports_track_state_snapshot if settings.enabled() else original(kernel)
