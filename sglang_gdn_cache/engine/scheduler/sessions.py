"""Streaming sessions that keep their history's tokens, and leave its memory to the tree.

SGLang's own hold a request's row and live slot from one turn to the next. An idle client would
then keep a slot from both the running requests and the eviction policy.
"""

from collections.abc import Callable

from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.session.streaming_session import StreamingSession

from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams.shapes import Req


class TreeSessions(StreamingSession):  # type: ignore[misc]
    """It has no records, so each turn is matched, saved and released like any other request."""

    def take(self, req: Req) -> None:
        pass

    def try_cache_finished_req(self, req: Req) -> bool:
        """End the turn, unless it is only retracted."""
        session = req.session
        if session is not None and session.streaming and req.finished():
            if isinstance(req.finished_reason, FINISH_ABORT):
                session.abort_req()
            else:
                session.finish_req(req)
        return False


def bind_media_namespace(original: Callable[..., None], req: Req, **options: int) -> None:
    """Give a session's turn the namespace that its whole prompt would have outside a session.

    SGLang names a session's namespace after all of its media, so each new image would cut a turn
    off from the checkpoints of the one before. Elsewhere it does so only where the prompt's padding
    tokens do not identify the media. The page size is left out, since it selects a namespace for
    prompts with images alone, in which a session's earlier text would not be found.
    """
    session, is_fork = req.session, req.inherits_session_context
    if (session is None and not is_fork) or not settings.enabled():
        return original(req, **options)
    req.session, req.inherits_session_context = None, False
    try:
        original(req)
    finally:
        req.session, req.inherits_session_context = session, is_fork
