"""Depths at which a client asks for a checkpoint."""

import reprlib
from collections.abc import Sequence, Sized
from itertools import zip_longest
from typing import cast

from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.req import Req

from sglang_gdn_cache.core import PLAIN_TTL
from sglang_gdn_cache.engine.frontend import Json, prompts

# A key of `custom_params`, which /generate, the OpenAI routes and Engine all carry to the Req.
FIELD = "gdn_checkpoints"
MAX_HINTS = 4
# Internal: the hints that marks became. They are kept apart, since none may cause a 400.
_MARKS = "gdn_marks"
# Internal: the lifetime in seconds of each of the client's own hints, and then of each mark's.
_TTLS = "gdn_ttls"


def ttls_of(req: Req) -> dict[int, int]:
    """The lifetime that the client asks for, by depth.

    This runs in the scheduler, so it never raises: it leaves out a hint that does not fit,
    as after `--allow-auto-truncate` has cut the prompt.
    """
    params = req.sampling_params.custom_params
    if not isinstance(params, dict):
        return {}
    hints = (_listed(params.get(FIELD)) + _listed(params.get(_MARKS)))[:MAX_HINTS]
    found: dict[int, int] = {}
    for hint, ttl in zip_longest(hints, _listed(params.get(_TTLS))[:MAX_HINTS]):
        if (depth := depth_of(hint, len(req.origin_input_ids))) is not None:
            found[depth] = max(ttl if type(ttl) is int else 0, found.get(depth, PLAIN_TTL))
    return found


def room_for_marks(sampling_params: Json) -> int:
    """How many of a request's hints its own `gdn_checkpoints` leave."""
    return max(MAX_HINTS - len(_listed(_hints_in(sampling_params.get("custom_params")))), 0)


def add(sampling_params: Json, marks: Sequence[tuple[int, int]]) -> None:
    """Add the hint and the ttl of each mark."""
    if marks:
        params = sampling_params.get("custom_params") or {}
        sampling_params["custom_params"] = params | {
            _MARKS: [hint for hint, _ in marks],
            _TTLS: [PLAIN_TTL] * len(_listed(params.get(FIELD))) + [ttl for _, ttl in marks],
        }


def check(hints: object, prompt_len: int) -> None:
    """Raise a `ValueError` that names the first bad hint, if there is one."""
    name = f"custom_params.{FIELD}"
    if not isinstance(hints, list):
        raise ValueError(f"{name} must be a list of token counts; got {reprlib.repr(hints)}")
    if len(hints) > MAX_HINTS:
        raise ValueError(f"{name} has {len(hints)} entries; the limit is {MAX_HINTS}")
    for i, hint in enumerate(hints):
        if depth_of(hint, prompt_len) is None:
            raise ValueError(
                f"{name}[{i}] must be a whole number of tokens from 1 to {prompt_len}, the "
                f"prompt's length, or a negative one to count from its end; "
                f"got {reprlib.repr(hint)}"
            )


def check_request(obj: GenerateReqInput, input_ids: Sized | None) -> None:
    """Refuse a bad hint in the tokenizer manager, where a `ValueError` becomes a 400."""
    if input_ids is None:
        return
    prompts.check_tokenized(obj, input_ids)
    hints = _hints_in(cast(Json, obj.sampling_params or {}).get("custom_params"))
    if hints is not None:
        check(hints, len(input_ids))


def _hints_in(custom_params: object) -> object:
    return custom_params.get(FIELD) if isinstance(custom_params, dict) else None


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def depth_of(hint: object, prompt_len: int) -> int | None:
    """The depth that `hint` names, or None if it lies outside the prompt."""
    if type(hint) is not int:
        return None
    depth = hint if hint >= 0 else prompt_len + hint
    return depth if 1 <= depth <= prompt_len else None
