"""The model-less scheduler, with the calls that our seams add to SGLang's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.engine.scheduler.admission import GdnPrefillAdder
from sglang_gdn_cache.replay.results import Sent
from sglang_gdn_cache.replay.simulation.loads import Load
from sglang_gdn_cache.replay.simulation.pools import Pools
from sglang_gdn_cache.replay.simulation.server import StockServer
from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS
from sglang_gdn_cache.replay.traces.weka import GENERATION_PROMPT, REPLY_HEADER


class GdnServer(StockServer):
    _adder_class = GdnPrefillAdder

    def __init__(self, load: Load, pools: Pools, cache: Any) -> None:
        super().__init__(load, pools, cache)
        cache.clock.source = lambda: load.now

    def _request(self, sent: Sent) -> Any:
        req = super()._request(sent)
        request = self._cache.requests.of(req)
        request.conversation = self._load.conversation(sent)
        if (last_message := self._load.trace[sent.index].last_message) is not None:
            reply_start = sent.prompt_len - GENERATION_PROMPT
            request.boundaries = Boundaries(None, last_message, reply_start, REPLY_HEADER)
        if self._load.setup.drafts and sent.output_len > 1:
            # A verify saves at the track interval alone, and not at a reply's last page.
            request.last_depth = 2 * MAX_REQUEST_TOKENS
        return req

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
