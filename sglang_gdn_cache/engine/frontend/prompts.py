"""Refuses the prompts that would stop the scheduler: empty ones, and ids that name no token.

What SGLang refuses by itself, such as an empty text, is left to it.
"""

import reprlib
from collections.abc import Sized

from sglang.srt.managers.io_struct import GenerateReqInput


def check(request: GenerateReqInput, vocabulary: int) -> None:
    """Raise a `ValueError` that names the first bad token id. No part of its batch has run."""
    ids = request.input_ids
    if isinstance(ids, list) and ids and isinstance(ids[0], list):
        for i, prompt in enumerate(ids):
            _check_ids(f"Prompt {i} of the batch", prompt, vocabulary)
    else:
        _check_ids("The prompt", ids, vocabulary)


def check_tokenized(request: GenerateReqInput, input_ids: Sized) -> None:
    """Refuse what SGLang lets through: an empty member of a batch, or a text with no tokens."""
    session = getattr(request, "session_params", None)
    has_history = isinstance(session, dict) and session.get("id")
    if not len(input_ids) and not has_history:
        raise ValueError("The prompt is empty. Send at least one token.")


def _check_ids(name: str, ids: object, vocabulary: int) -> None:
    if not isinstance(ids, list):
        return  # SGLang's own validation knows the other sequences that it takes.
    try:
        if not ids or 0 <= min(ids) <= max(ids) < vocabulary:
            return
    except TypeError:
        pass
    for position, token in enumerate(ids):
        if not isinstance(token, int) or not 0 <= token < vocabulary:
            raise ValueError(
                f"{name} has the token id {reprlib.repr(token)} at position {position}, outside "
                f"the model's vocabulary of 0 to {vocabulary - 1}."
            )
