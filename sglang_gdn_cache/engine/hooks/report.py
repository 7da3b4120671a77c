"""Carries a request's `gdn_report` from the scheduler to `meta_info.gdn_cache`.

SGLang's `customized_info` is the way between the two processes. It takes each value for a
list that grows with the output, so the report is picked out before SGLang sees it.
"""

from collections.abc import Callable, Sequence

from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams.client_shapes import Json
from sglang_gdn_cache.engine.seams.shapes import Req

KEY = "gdn_cache"

Rows = dict[str, list[object]]
"""For each key, a value for each request of a step."""


class ReportingStreamer(SchedulerOutputStreamer):
    has_additional_customized_info = True

    def build_additional_customized_info(self, reqs: Sequence[Req]) -> Rows:
        # The key goes out on every step, since SGLang skips `add_to_meta_info` without one.
        return {KEY: [_take(req) for req in reqs]}


def meta_info_of(req: Req) -> Json | None:
    """The whole of this module's job on a patched SGLang, which does the carrying."""
    report = getattr(req, "gdn_report", None)
    return None if report is None else {KEY: report}


def streamer_class(original: Callable[[object], type], scheduler: object) -> type:
    return ReportingStreamer if settings.enabled() else original(scheduler)


def add_to_meta_info(
    original: Callable[..., None],
    manager: object,
    meta_info: Json,
    state: object,
    customized_info: Rows,
    index: int,
    finish_reason: object,
) -> None:
    if KEY in customized_info:
        report = customized_info[KEY][index] or getattr(state, "gdn_report", None)
        if report is not None:
            meta_info[KEY] = vars(state)["gdn_report"] = report
        customized_info = {key: rows for key, rows in customized_info.items() if key != KEY}
    original(manager, meta_info, state, customized_info, index, finish_reason)


def _take(req: Req) -> Json | None:
    """The report, once: a stream's later chunks repeat it from memory."""
    report: Json | None = getattr(req, "gdn_report", None)
    if report is None or getattr(req, "gdn_report_sent", False):
        return None
    vars(req)["gdn_report_sent"] = True
    return report
