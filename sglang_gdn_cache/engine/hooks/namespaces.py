"""The wrappers that choose a request's namespace in the tree, before it is matched."""

from collections.abc import Callable

from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler

from sglang_gdn_cache.engine.frontend import salts
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams import wraps, writes


@wraps(Scheduler, "_maybe_namespace_elastic_radix_cache")
@writes(Req, "extra_key")
def separate_by_salt(original: Callable[..., None], scheduler: Scheduler, req: Req) -> None:
    """Keep embedding requests with different salts apart. SGLang calls this for each request."""
    if (key := salts.carried_key(req)) and settings.enabled():
        req.extra_key = key + (req.extra_key or "")  # SGLang reads an adapter's id from the end.
    original(scheduler, req)


@wraps(Req, "bind_multimodal_cache_namespace")
@writes(Req, "session", "inherits_session_context")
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
