"""Depths at which a client asks for a checkpoint."""

from typing import Any

# A key of `custom_params`, which /generate, the OpenAI routes and Engine all carry to the Req.
FIELD = "gdn_checkpoints"
MAX_HINTS = 4


def validate(value: object, prompt_len: int) -> tuple[int, ...]:
    """Return the named depths in rising order, or raise a `ValueError` that names the fault."""
    name = f"custom_params.{FIELD}"
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list of token counts, not {value!r}")
    if len(value) > MAX_HINTS:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {MAX_HINTS}")
    for i, depth in enumerate(value):
        if type(depth) is not int or not 1 <= depth <= prompt_len:
            raise ValueError(
                f"{name}[{i}] must be an integer from 1 to the prompt's length, {prompt_len}, "
                f"not {depth!r}"
            )
    return tuple(sorted(set(value)))


def positions_of(req: Any) -> tuple[int, ...]:
    """The depths that the client named, in rising order. For the scheduler: it never raises."""
    params = req.sampling_params.custom_params
    if not params or FIELD not in params:
        return ()
    try:
        return validate(params[FIELD], len(req.origin_input_ids))
    except ValueError:
        # Only a front end that bypasses SGLang's tokenizer manager lets a bad hint get here.
        return ()
