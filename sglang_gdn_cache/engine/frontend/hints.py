"""Depths at which a client asks for a checkpoint."""

import reprlib
from collections.abc import Callable, Sequence, Sized

from sglang_gdn_cache.core.favours import PLAIN_TTL
from sglang_gdn_cache.engine.frontend import prompts
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams.client_shapes import Generation, Json
from sglang_gdn_cache.engine.seams.shapes import Req

# A key of `custom_params`, which /generate, the OpenAI routes and Engine all carry to the Req.
FIELD = "gdn_checkpoints"
MAX_HINTS = 4
# Internal: the lifetime in seconds that each of those hints asks for.
_TTLS = "gdn_ttls"


def positions_of(req: Req) -> tuple[int, ...]:
    """The depths that the client named, in rising order."""
    return tuple(sorted(ttls_of(req)))


def ttls_of(req: Req) -> dict[int, int]:
    """The lifetime that the client asks for, by depth.

    This runs in the scheduler, so it never raises: it leaves out a hint that does not fit,
    as after `--allow-auto-truncate` has cut the prompt.
    """
    params = req.sampling_params.custom_params
    hints = _hints_in(params)
    if not isinstance(hints, list) or not isinstance(params, dict):
        return {}
    ttls = params.get(_TTLS)
    if not isinstance(ttls, list) or len(ttls) != len(hints):
        ttls = [PLAIN_TTL] * MAX_HINTS
    found: dict[int, int] = {}
    for hint, ttl in zip(hints[:MAX_HINTS], ttls, strict=False):
        if (depth := _depth(hint, len(req.origin_input_ids))) is not None:
            found[depth] = max(ttl if type(ttl) is int else 0, found.get(depth, PLAIN_TTL))
    return found


def add(sampling_params: Json, marks: Sequence[tuple[int, int]]) -> None:
    """Add the hint and ttl of the latest `marks`, as far as the request's own hints leave room."""
    params = sampling_params.get("custom_params") or {}
    own = params.get(FIELD) or []
    if isinstance(own, list) and len(own) < MAX_HINTS:
        marks = marks[len(own) - MAX_HINTS :]
        sampling_params["custom_params"] = params | {
            FIELD: own + [hint for hint, _ in marks],
            _TTLS: [PLAIN_TTL] * len(own) + [ttl for _, ttl in marks],
        }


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


def check_request(obj: Generation, input_ids: Sized | None) -> None:
    """Refuse a bad hint in the tokenizer manager, where a `ValueError` becomes a 400."""
    if input_ids is None:
        return
    prompts.check_tokenized(obj, input_ids)
    hints = _hints_in((obj.sampling_params or {}).get("custom_params"))
    if hints is not None:
        check(hints, len(input_ids))


def validate_request(
    original: Callable[..., None],
    manager: object,
    obj: Generation,
    input_ids: Sized | None,
    **kwargs: object,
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
