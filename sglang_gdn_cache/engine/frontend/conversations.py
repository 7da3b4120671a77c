"""The headers by which clients name a conversation, on their way to the scheduler.

The name never decides a hit. It only tells eviction when a conversation has left a prefix behind.
"""

import zlib
from collections.abc import Mapping

from sglang.srt.managers.req import Req

from sglang_gdn_cache.engine.frontend import Json

HEADERS = ("x-session-id", "x-dynamo-session-id", "x-correlation-id")
# A key of `custom_params`, which every route carries to the Req.
_FIELD = "gdn_conversation"


def carry(headers: Mapping[str, str], sampling_params: Json) -> None:
    """Add any name in `headers`. Bad `custom_params` stay as they are, for SGLang to refuse."""
    name = next(filter(None, map(headers.get, HEADERS)), None)
    params = sampling_params.get("custom_params")
    if name is not None and isinstance(params, dict | None):
        sampling_params["custom_params"] = (params or {}) | {_FIELD: zlib.crc32(name.encode())}


def name_of(req: Req) -> int | None:
    params = req.sampling_params.custom_params
    name = params.get(_FIELD) if isinstance(params, dict) else None
    return name if type(name) is int else None
