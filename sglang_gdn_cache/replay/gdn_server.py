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
        self._cache.before_launch(batch)
        self._cache.after_launch(batch)

    @contextmanager
    def _processing(self) -> Iterator[None]:
        self._cache.manager.steps.before_result()
        yield
        self._cache.manager.steps.processed()

    def _steps_to_stop(self, req: Any) -> int:
        # The restore after a promotion takes a step of its own.
        return super()._steps_to_stop(req) if req.gdn.live.warm else 1

    def _skipped(self, req: Any, steps: int) -> None:
        live = req.gdn.live
        self._cache.manager.ledger.write(live, live.depth + steps, live.writer)
