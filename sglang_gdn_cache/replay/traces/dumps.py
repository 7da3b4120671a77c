"""The request dumps that an SGLang server writes. They are pickles, read without running them."""

import array
import logging
import math
import pickle
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import IO, Any, NamedTuple

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS, Request

logger = logging.getLogger(__name__)

_WIDTH = 4
_SEPARATE_CACHES = ("extra_key", "cache_salt", "lora_path", "image_data", "video_data")


class Served(NamedTuple):
    seconds: float
    prompt_len: int
    output_len: int
    is_text: bool
    namespace: str
    prompt: bytes
    """Token ids or characters, each `_WIDTH` bytes."""
    reply: bytes


class _Inert:
    """Stands for every class and function that a dump names, and only keeps what it is given."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Inert":
        return _Inert()

    def extend(self, values: Any) -> None:
        pass

    def __repr__(self) -> str:
        return repr(vars(self))


def _int_array(_class: Any, typecode: str, _format: int, data: bytes) -> list[int]:
    return array.array(typecode, data).tolist()


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("array", "_array_reconstructor"):
            return lambda *parts: _int_array(*parts)
        return _Inert


def read(stream: IO[bytes]) -> list[Served]:
    try:
        dump = _Reader(stream).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ReplayError(f"not a readable request dump ({error!r})") from error
    records = dump.get("requests") if isinstance(dump, dict) else dump
    if not isinstance(records, list):
        raise ReplayError("this pickle is not one of SGLang's request dumps")
    return list(_served(records))


def _served(records: list[Any]) -> Iterator[Served]:
    unserved = 0
    for number, record in enumerate(records, 1):
        try:
            served = _parse(*record[:3])
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ReplayError(f"request {number}: {error}") from error
        if served is None:
            unserved += 1
        else:
            yield served
    if unserved:
        logger.warning("Left out %d requests with no prompt, or no count of its tokens.", unserved)


def _parse(request: Any, output: Any, created: float) -> Served | None:
    fields = request if isinstance(request, dict) else request.state
    output = output or {}
    counts = output.get("meta_info") or {}
    output_len = int(counts.get("completion_tokens") or 0)
    if ids := fields.get("input_ids"):
        prompt_len, reply_ids = len(ids), output.get("output_ids") or []
        output_len = output_len or len(reply_ids)
        prompt = array.array("i", ids).tobytes()
        # A streamed reply may have left only its last piece.
        reply = array.array("i", reply_ids if len(reply_ids) == output_len else []).tobytes()
    elif fields.get("text") and counts.get("prompt_tokens"):
        prompt_len = int(counts["prompt_tokens"])
        prompt = fields["text"].encode("utf-32-le", "replace")
        reply = (output.get("text") or "").encode("utf-32-le", "replace")
    else:
        return None
    if prompt_len < 1 or not 0 <= output_len <= MAX_REQUEST_TOKENS - prompt_len:
        raise ValueError(f"its length is not between 1 and {MAX_REQUEST_TOKENS:,} tokens")
    if not math.isfinite(created):
        raise ValueError(f"its time is {created}")
    namespace = repr([fields.get(name) for name in _SEPARATE_CACHES])
    return Served(created, prompt_len, output_len, not ids, namespace, prompt, reply)


def link(served: list[Served]) -> list[Request]:
    """Order dumped requests by time, and find the earlier request that shares most with each.

    Earlier sequences are kept sorted, so the best match for a prompt is one of its two neighbours.
    """
    served = sorted(served)
    if texts := sum(request.is_text for request in served):
        logger.warning("%d prompts are text: what they share is estimated by characters.", texts)
    trace = []
    seen: dict[Hashable, list[tuple[bytes, int]]] = {}
    for index, request in enumerate(served):
        earlier = seen.setdefault((request.is_text, request.namespace), [])
        at = bisect_left(earlier, (request.prompt,))
        neighbours = earlier[max(at - 1, 0) : at + 1]
        common, source = max(
            ((_common(request.prompt, whole), other) for whole, other in neighbours),
            default=(0, -1),
        )
        shared = min(_tokens_in(served[source], common), request.prompt_len) if common else 0
        trace.append(
            Request(request.seconds, request.prompt_len, request.output_len, source, shared)
        )
        whole = request.prompt + request.reply
        earlier.insert(bisect_left(earlier, (whole,)), (whole, index))
    return trace


def _common(one: bytes, other: bytes) -> int:
    view = memoryview(other)
    lengths = range(_WIDTH, min(len(one), len(other)) + 1, _WIDTH)
    return _WIDTH * bisect_left(lengths, True, key=lambda size: not one.startswith(view[:size]))


def _tokens_in(request: Served, size: int) -> int:
    if size <= len(request.prompt):
        return size * request.prompt_len // len(request.prompt)
    in_reply = size - len(request.prompt)
    return request.prompt_len + in_reply * request.output_len // len(request.reply)
