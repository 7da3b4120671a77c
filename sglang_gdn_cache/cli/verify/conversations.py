"""The conversations that `verify` sends: built in, or from a file of the operator's."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Message = dict[str, Any]

# The fields of a chat request that change how its messages are rendered.
_RENDERING = ("tools", "chat_template_kwargs", "reasoning_effort")


class BadFile(Exception):
    """The message names the file, the line and what is wrong with it."""


@dataclass(frozen=True)
class Conversation:
    name: str
    messages: list[Message]
    """The last one awaits a reply."""
    options: dict[str, Any]

    @property
    def text(self) -> str:
        """What the messages say, with none of the chat template's markers."""
        return "\n\n".join(text for message in self.messages for text in _texts(message))


def read(path: Path) -> list[Conversation]:
    """The chat requests of a JSON Lines file. Raises `BadFile` unless every line is one."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror}.") from None
    except UnicodeError:
        raise BadFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = enumerate(text.split("\n"), 1)
    found = [_parse(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    if not found:
        raise BadFile(f"{path} has no conversations.")
    return found


def _parse(name: str, line: str) -> Conversation:
    shape = 'Each line must be one whole object, such as {"messages": [{"role": "user", ...}]}.'
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise BadFile(f"{name}, column {error.colno}: {error.msg}. {shape}") from None
    messages = request.get("messages") if isinstance(request, dict) else None
    if not isinstance(messages, list):
        raise BadFile(f'{name} has no list of "messages". {shape}')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise BadFile(f'{name}: message {number} has no "role". {shape}')
        if not all(isinstance(text, str) for text in _texts(message)):
            raise BadFile(f"{name}: message {number} is not all text, and verify sends only text.")
    if "user" not in (roles := [message["role"] for message in messages]):
        raise BadFile(f'{name} has no message with the role "user", only {reprlib.repr(roles)}.')
    # A log or a training set ends with the reply, which the server is to write anew.
    while messages[-1]["role"] == "assistant":
        messages.pop()
    options = {key: request[key] for key in _RENDERING if request.get(key) is not None}
    return Conversation(name, messages, options)


def _texts(message: Message) -> Iterator[Any]:
    content = message.get("content")
    if isinstance(content, list):
        yield from (part.get("text") if isinstance(part, dict) else None for part in content)
    elif content is not None:
        yield content


_SYSTEM = (
    "You help the night shift of a small waterworks. The plant has two pumps, north and south, a "
    "sand filter and a tower that holds 900 cubic metres. Give pressures in bar, and times on the "
    "24-hour clock. If the tower may fall below a third, tell the shift to wake Marit, the duty "
    "engineer. Never guess a reading: look it up."
)
_QUESTION = (
    "The north pump tripped twice tonight, first at 01:10 and again about an hour later. I reset "
    "it both times, but now it sounds as if it were full of gravel. The tower is at 52%, and the "
    "bakery and the dairy both start drawing at 04:30. Can I leave it running until the morning, "
    "or should I change over to south?"
)
_ANSWER = (
    "A noise like gravel usually means cavitation: the pump is short of water at its inlet, and "
    "bubbles collapse against the impeller. A blocked strainer, a half-closed valve or a low well "
    "could each cause it. Before you change over, let me see what the inlet pressure did in the "
    "minutes before each trip."
)
_LOG = (
    "00:40 inlet 0.82 bar, outlet 5.1 bar, 41 A\n"
    "01:08 inlet 0.31 bar, outlet 4.2 bar, 47 A\n"
    "01:10 TRIP, motor overload\n"
    "01:25 reset by operator, inlet 0.77 bar\n"
    "02:12 inlet 0.24 bar, outlet 3.9 bar, 49 A\n"
    "02:14 TRIP, motor overload\n"
    "Strainer last cleaned 71 days ago; the interval is 30."
)
_CALL = {"name": "read_log", "arguments": '{"pump": "north"}'}

BUILT_IN = Conversation(
    "the built-in conversation",
    [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": _QUESTION},
        {
            "role": "assistant",
            "content": _ANSWER,
            "reasoning_content": "The log will show whether the pressure fell before the trip.",
            "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": "call00001", "content": _LOG},
    ],
    {},
)
"""A tool loop, whose parts are each long enough to earn a checkpoint with any tokenizer."""
