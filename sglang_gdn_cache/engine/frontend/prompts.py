"""Refuses the prompts that would stop the scheduler: empty ones, and ids that name no token."""

import reprlib
from collections.abc import Iterator, Sized

from sglang_gdn_cache.engine.seams.client_shapes import Generation


def check(request: Generation, vocabulary: int) -> None:
    """Raise a `ValueError` that names the first bad prompt. No part of its batch has run."""
    continues = _continues(request)
    for name, text in _each(request.text, str):
        if not text and not continues and not request.contains_mm_input():
            raise ValueError(f"{name} is empty. Send at least one token.")
    for name, ids in _each(request.input_ids, int):
        if not ids and not continues:
            raise ValueError(f"{name} is empty. Send at least one token.")
        _check_ids(name, ids, vocabulary)


def check_tokenized(request: Generation, input_ids: Sized) -> None:
    """A tokenizer, or an image's processor, may yet have made nothing of a text."""
    if not len(input_ids) and not _continues(request):
        raise ValueError("The prompt has no tokens. Send at least one.")


def _continues(request: Generation) -> bool:
    """Whether a session's history supplies tokens of its own."""
    session = getattr(request, "session_params", None)
    return isinstance(session, dict) and bool(session.get("id"))


def _each(given: object, kind: type) -> Iterator[tuple[str, object]]:
    is_batch = isinstance(given, list) and given and (kind is str or isinstance(given[0], list))
    if is_batch and isinstance(given, list):
        yield from ((f"Prompt {i} of the batch", prompt) for i, prompt in enumerate(given))
    elif given is not None:
        yield "The prompt", given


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
