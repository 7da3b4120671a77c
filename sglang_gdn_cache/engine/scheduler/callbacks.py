"""The cache's side of the scheduler's callbacks.

A patched SGLang makes these calls itself. On a stock one, `hooks` makes them.
"""

from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_memory, get_schedule

from sglang_gdn_cache.engine.frontend.report import meta_info_of
from sglang_gdn_cache.engine.scheduler.fences import Fences

if TYPE_CHECKING:
    from collections.abc import Callable

    from sglang_gdn_cache.engine.scheduler.steps import Steps
    from sglang_gdn_cache.engine.scheduler.worker import Worker


class Callbacks:
    steps: "Steps"
    worker: "Worker"
    cache_controller: Any
    report_metrics: "Callable[[], None]"

    def get_prefill_adder_class(self) -> type:
        from sglang_gdn_cache.engine.scheduler.admission import (
            GdnPrefillAdder,  # It imports the cache.
        )

        return GdnPrefillAdder

    def attach_streams(self, schedule_stream: Any, forward_stream: Any) -> None:
        transfers = []
        if self.cache_controller is not None:
            engine = self.cache_controller.l2_transfer_engine
            transfers = [
                engine.device_to_host_stream,
                engine.fenced_device_to_host_stream,
                engine.host_to_device_stream,
            ]
        self.worker.fences = Fences(
            schedule_stream,
            forward_stream if get_schedule().launches_before_result else schedule_stream,
            transfers,
            slots_move=get_memory().enable_unified_memory,
        )

    def before_launch(self, batch: Any) -> None:
        self.steps.before_launch(batch)

    def after_launch(self, batch: Any) -> None:
        self.steps.after_launch()

    def before_result(self, batch: Any) -> None:
        self.steps.before_result()

    def after_result(self, batch: Any) -> None:
        self.steps.after_result()
        self.report_metrics()

    def request_meta_info(self, req: Any) -> dict[str, Any] | None:
        return meta_info_of(req)
