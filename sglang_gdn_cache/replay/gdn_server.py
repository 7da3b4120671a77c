"""The model-less scheduler, with the calls that our seams add to SGLang's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang_gdn_cache.engine.scheduler.admission import GdnPrefillAdder
from sglang_gdn_cache.replay.server import StockServer


class GdnServer(StockServer):
    _adder_class = GdnPrefillAdder

    def _admitted(self, req: Any) -> None:
        super()._admitted(req)
        self._outcome.reasons[int(req.rid)] = req.gdn_report["reason"]

    def _launch(self, batch: Any) -> None:
        self._cache.steps.before_launch(batch)
        self._cache.steps.after_launch()

    @contextmanager
    def _processing(self) -> Iterator[None]:
        self._cache.steps.before_result()
        yield
        self._cache.steps.after_result()

    def _steps_to_stop(self, req: Any) -> int:
        # The restore after a promotion takes a step of its own.
        return super()._steps_to_stop(req) if req.gdn.run.live.warm else 1

    def _skipped(self, req: Any, steps: int) -> None:
        req.gdn.run.live.depth += steps
