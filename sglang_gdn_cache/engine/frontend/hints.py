"""Depths at which a client asks for a checkpoint."""

import reprlib
from collections.abc import Callable, Sized
from typing import Any

from sglang_gdn_cache.engine.launch import settings

# A key of `custom_params`, which /generate, the OpenAI routes and Engine all carry to the Req.
FIELD = "gdn_checkpoints"
MAX_HINTS = 4


def positions_of(req: Any) -> tuple[int, ...]:
    """The depths that the client named, in rising order.

    This runs in the scheduler, so it never raises: it leaves out a hint that does not fit,
    as after `--allow-auto-truncate` has cut the prompt.
    """
    hints = _hints_in(req.sampling_params.custom_params)
    if not isinstance(hints, list):
        return ()
    depths = {_depth(hint, len(req.origin_input_ids)) for hint in hints[:MAX_HINTS]}
    return tuple(sorted(depth for depth in depths if depth is not None))


def check(hints: object, prompt_len: int) -> None:
    """Raise a `ValueError` that names the first bad hint, if there is one."""
    name = f"custom_params.{FIELD}"
    if not isinstance(hints, list):
        raise ValueError(f"{name} must be a list of token counts; got {reprlib.repr(hints)}")
    if len(hints) > MAX_HINTS:
        raise ValueError(f"{name} has {len(hints)} entries; the limit is {MAX_HINTS}")
    for i, hint in enumerate(hints):
        if _depth(hint, prompt_len) is None:
            raise ValueError(
                f"{name}[{i}] must be a whole number of tokens from 1 to {prompt_len}, the "
                f"prompt's length, or a negative one to count from its end; "
                f"got {reprlib.repr(hint)}"
            )


def check_request(obj: Any, input_ids: Sized | None) -> None:
    """Refuse a bad hint in the tokenizer manager, where a `ValueError` becomes a 400."""
    hints = _hints_in((obj.sampling_params or {}).get("custom_params"))
    if hints is not None and input_ids is not None:
        check(hints, len(input_ids))


def validate_request(
    original: Callable[..., None], manager: Any, obj: Any, input_ids: Sized | None, **kwargs: Any
) -> None:
    if settings.enabled():
        check_request(obj, input_ids)
    original(manager, obj, input_ids, **kwargs)


def _hints_in(custom_params: object) -> object:
    return custom_params.get(FIELD) if isinstance(custom_params, dict) else None


def _depth(hint: object, prompt_len: int) -> int | None:
    if type(hint) is not int:
        return None
    depth = hint if hint >= 0 else prompt_len + hint
    return depth if 1 <= depth <= prompt_len else None
