"""What the cache made of a caching field that it could not take as it was sent.

Such a field is advice, so it never fails a request. The reply's report and a counter tell of it.
"""

import functools
from collections.abc import Callable, Mapping
from enum import StrEnum, auto

from sglang_gdn_cache.core import METRIC_PREFIX

METRIC = f"{METRIC_PREFIX}adjusted_fields_total"
_MOST_SENTENCES = 8


class Field(StrEnum):
    """The values of the counter's label."""

    CACHE_CONTROL = auto()
    PROMPT_CACHE_BREAKPOINT = auto()
    PROMPT_CACHE_OPTIONS = auto()
    PROMPT_CACHE_RETENTION = auto()
    PROMPT_CACHE_KEY = auto()
    MARK = auto()
    """A mark that was understood, but left out."""


class Adjustments:
    """The adjustments of one request, each counted and described in a sentence."""

    def __init__(self, counters: Mapping[Field, Callable[[], None]]) -> None:
        self._counters = counters
        self.sentences: list[str] = []

    def add(self, field: Field, sentence: str) -> None:
        if count := self._counters.get(field):
            count()
        if len(self.sentences) < _MOST_SENTENCES:
            self.sentences.append(sentence)


@functools.cache
def counters() -> dict[Field, Callable[[], None]]:
    """The first call creates every series at 0, so that `rate()` sees its first step."""
    # The client picks its multiprocess mode on import, by a variable that SGLang sets late.
    from prometheus_client import Counter
    from sglang.srt.runtime_context import get_observability, get_serving

    if not get_observability().enable_metrics:
        return {}
    labels = {"model_name": get_serving().served_model_name}
    labels |= get_observability().extra_metric_labels or {}
    text = "Caching fields of requests that were read as their nearest value, or ignored."
    counter = Counter(METRIC, text, [*labels, "field"])
    return {field: counter.labels(*labels.values(), field).inc for field in Field}
