"""The boundaries inside a message, which no marker shows: its content parts, and its media.

A template joins text parts with nothing between them. So the frontend counts the tokens of the
last few, and the scheduler counts back from the message's end. A depth may be off by a token or
two, which the habits in `core/placement/` then learn like any other offset.
"""

from collections.abc import Callable, Sized

from sglang.srt.managers.req import Req

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.marks import content_key

# A key of `custom_params`, which every route carries to the Req.
_FIELD = "gdn_parts"
_MOST_PARTS = 4
_MOST_CHARACTERS = 4096
"""How much of a message's end is tokenized a second time, which delays the first token."""
_LONGEST_CLOSING = 4


def carry(messages: object, encode: Callable[[str], Sized], sampling_params: Json) -> None:
    """Add how far before the last message's end each of its last text parts starts."""
    last = messages[-1] if isinstance(messages, list) and messages else None
    blocks = last.get(content_key(last)) if isinstance(last, dict) else None
    params = sampling_params.get("custom_params")
    if not isinstance(blocks, list) or not isinstance(params, dict | None):
        return
    texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
    tails, tokens, characters = [], 0, 0
    # The first part starts with its message, and one after an image where that ends.
    for text, before in list(zip(texts[:0:-1], texts[-2::-1], strict=True))[:_MOST_PARTS]:
        if not isinstance(text, str) or not isinstance(before, str):
            break
        if (characters := characters + len(text)) > _MOST_CHARACTERS:
            break
        tails.append(tokens := tokens + len(encode(text)))
    if tails:
        sampling_params["custom_params"] = (params or {}) | {_FIELD: tails}


def starts_in(req: Req, shown: Boundaries) -> tuple[int, ...]:
    """The depths of the parts that `carry` has measured, less a token that may merge with them."""
    params = req.sampling_params.custom_params
    tails = params.get(_FIELD) if isinstance(params, dict) else None
    if not isinstance(tails, list) or shown.reply_start is None:
        return ()
    closing = range(shown.reply_start - _LONGEST_CLOSING, shown.reply_start)
    end = next((at for at in shown.special_depths() if at in closing), shown.reply_start)
    return tuple(
        end - tail - 1 for tail in tails[:_MOST_PARTS] if type(tail) is int and 0 <= tail < end
    )


def media_end(req: Req, shown: Boundaries) -> int | None:
    """The depth past the prompt's last image, video or sound, and any token that closes it."""
    items = req.multimodal_inputs.mm_items if req.multimodal_inputs else ()
    end: int | None = max((at + 1 for item in items for _, at in item.offsets or ()), default=None)
    return None if end is None else end + (end in shown.special_depths())
