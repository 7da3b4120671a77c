"""The model-less scheduler, with the calls that our seams add to SGLang's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang_gdn_cache.engine.scheduler.admission import GdnPrefillAdder
from sglang_gdn_cache.replay.simulation.loads import Load
from sglang_gdn_cache.replay.simulation.pools import Pools
from sglang_gdn_cache.replay.simulation.server import StockServer


class GdnServer(StockServer):
    _adder_class = GdnPrefillAdder

    def __init__(self, load: Load, pools: Pools, cache: Any) -> None:
        super().__init__(load, pools, cache)
        cache.clock.source = lambda: load.now

    def _admitted(self, req: Any) -> None:
        super()._admitted(req)
        self._sent(req).reason = req.gdn.report.reason.value

    def _launch(self, batch: Any) -> None:
        self._cache.before_launch(batch)
        self._cache.after_launch(batch)

    @contextmanager
    def _processing(self) -> Iterator[None]:
        self._cache.before_result()
        yield
        self._cache.after_result()

    def _steps_to_stop(self, req: Any) -> int:
        # A restore after a promotion takes a step of its own, and so does a save in decode.
        depth = req.kv.kv_committed_len
        target = self._cache.manager.steps.next_reply_save(req.gdn, depth)
        alone = not req.gdn.live.warm or (target is not None and target.depth == depth)
        return 1 if alone else super()._steps_to_stop(req)

    def _skipped(self, req: Any, steps: int) -> None:
        self._cache.manager.steps.jump(req.gdn, steps)
