"""Streaming sessions that keep their history's tokens, and leave its memory to the tree.

SGLang's own hold a request's row and live slot from one turn to the next. An idle client would
then keep a slot from both the running requests and the eviction policy.
"""

from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.session.streaming_session import StreamingSession
from typing_extensions import override


class TreeSessions(StreamingSession):
    """Sessions whose turns are each matched, saved and released like any other request."""

    @override
    def take(self, req: Req) -> None:
        """Keep a request's row and slot from passing to its session."""

    @override
    def try_cache_finished_req(self, req: Req) -> bool:
        """End the session's turn unless it is only retracted, and leave the caching to the tree."""
        session = req.session
        if session is not None and session.streaming and req.finished():
            if isinstance(req.finished_reason, FINISH_ABORT):
                session.abort_req()
            else:
                session.finish_req(req)
        return False
