"""Finds an instruction that SGLang moves from late in a chat to the top of the prompt.

Most templates take only one system message, so the Responses route merges the others into it.
The prompt then parts from the last turn's inside the system prompt.
"""

from sglang_gdn_cache.engine.frontend import Json

_INSTRUCTIONS = ("developer", "system")


def moved_in(body: Json) -> str | None:
    """A sentence on the late instruction that is new in this turn of a Responses body, if any.

    One that an earlier turn has moved is at the top of both prompts, and costs nothing more.
    """
    items = body.get("input")
    found = None
    for index in reversed(range(len(items) if isinstance(items, list) else 0)):
        item = body["input"][index]
        role = item.get("role") if isinstance(item, dict) else None
        if role in _INSTRUCTIONS:
            found = index, role
        elif role == "assistant" or (role is None and not _is_a_result(item)):
            break
    else:
        found = found if body.get("previous_response_id") else None
    if found is None:
        return None
    return (
        f"SGLang moved the {found[1]} message at input.{found[0]} to the top of the prompt, so the "
        "chat before it is computed again. Send such a note as a user message."
    )


def _is_a_result(item: object) -> bool:
    return isinstance(item, dict) and str(item.get("type")).endswith("_output")
