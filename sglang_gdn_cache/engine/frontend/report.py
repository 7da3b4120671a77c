"""Carries a request's `gdn_report` from the scheduler to `meta_info.gdn_cache`.

SGLang's `customized_info` is the way between the two processes. It takes each value for a
list that grows with the output, so the report is picked out before SGLang sees it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

from sglang_gdn_cache.engine.launch import settings

KEY = "gdn_cache"


class ReportingStreamer(SchedulerOutputStreamer):
    has_additional_customized_info = True

    def build_additional_customized_info(self, reqs: Sequence[Any]) -> dict[str, list[Any]]:
        # The key goes out on every step, since SGLang skips `add_to_meta_info` without one.
        return {KEY: [_take(req) for req in reqs]}


def meta_info_of(req: Any) -> dict[str, Any] | None:
    """The whole of this module's job on a patched SGLang, which does the carrying."""
    report = getattr(req, "gdn_report", None)
    return None if report is None else {KEY: report}


def streamer_class(original: Callable[[Any], type], scheduler: Any) -> type:
    return ReportingStreamer if settings.enabled() else original(scheduler)


def add_to_meta_info(
    original: Callable[..., None],
    manager: Any,
    meta_info: dict[str, Any],
    state: Any,
    customized_info: dict[str, list[Any]],
    index: int,
    finish_reason: Any,
) -> None:
    if KEY in customized_info:
        report = customized_info[KEY][index] or getattr(state, "gdn_report", None)
        if report is not None:
            meta_info[KEY] = state.gdn_report = report
        customized_info = {key: rows for key, rows in customized_info.items() if key != KEY}
    original(manager, meta_info, state, customized_info, index, finish_reason)


def _take(req: Any) -> dict[str, Any] | None:
    """The report, once: a stream's later chunks repeat it from memory."""
    report: dict[str, Any] | None = getattr(req, "gdn_report", None)
    if report is None or getattr(req, "gdn_report_sent", False):
        return None
    req.gdn_report_sent = True
    return report
