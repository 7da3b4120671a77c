"""Carries a request's report from the scheduler to `meta_info.gdn_cache`.

SGLang's `customized_info` is the way between the two processes. It takes each value for a
list that grows with the output, so the report is picked out before SGLang sees it.
"""

from collections.abc import Callable, Sequence

from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager
from typing_extensions import override

from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.exchange import REPORT_KEY
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.scheduler.requests import record_of
from sglang_gdn_cache.engine.seams import wraps, writes

Rows = dict[str, list[object]]
"""For each key, a value for each request of a step."""


@writes(SchedulerOutputStreamer, "has_additional_customized_info")
class ReportingStreamer(SchedulerOutputStreamer):
    """The streamer of a scheduler's outputs, opted in to sending more with each."""

    has_additional_customized_info = True

    @override
    def build_additional_customized_info(self, reqs: Sequence[Req]) -> Rows:
        """Send each request's report once. A stream's later chunks repeat it from memory."""
        # The key goes out on every step, since SGLang skips `add_to_meta_info` without one.
        return {REPORT_KEY: [request and request.take_report() for request in map(record_of, reqs)]}


@wraps(Scheduler, "get_output_streamer_class")
def streamer_class(original: Callable[[Scheduler], type], scheduler: Scheduler) -> type:
    """Have the scheduler send each request's report with its first output."""
    return ReportingStreamer if settings.enabled() else original(scheduler)


@wraps(TokenizerManager, "update_request_meta_info")
def add_to_meta_info(
    original: Callable[..., None],
    manager: TokenizerManager,
    meta_info: Json,
    state: ReqState,
    customized_info: Rows,
    index: int,
    finish_reason: object,
) -> None:
    """Put the report in `meta_info` as an object, where SGLang would make it a list."""
    if REPORT_KEY in customized_info:
        report = customized_info[REPORT_KEY][index] or getattr(state, "gdn_report", None)
        if report is not None:
            meta_info[REPORT_KEY] = vars(state)["gdn_report"] = report
        customized_info = {key: rows for key, rows in customized_info.items() if key != REPORT_KEY}
    original(manager, meta_info, state, customized_info, index, finish_reason)
