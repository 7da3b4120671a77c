"""One HTTP request and its reply, as the cache follows them through SGLang's routes."""

from dataclasses import dataclass, field
from enum import Enum, auto

from starlette.types import Message, Send

from sglang_gdn_cache.engine.frontend.marks import Json

SCOPE_KEY = "gdn_cache"
"""Where an ASGI scope holds its exchange."""


class Api(Enum):
    NATIVE = auto()
    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    COUNT_TOKENS = auto()
    OLLAMA = auto()


@dataclass(eq=False)
class Exchange:
    """A stream's opening is held until its prompt is accepted, so that it can still be a 400."""

    api: Api
    send: Send
    body: Json = field(default_factory=dict)
    only_warms: bool = False
    reports: dict[int, Json] = field(default_factory=dict)
    """By the index of the choice."""
    reported: set[int] = field(default_factory=set)
    refusal: str | None = None
    accepted: bool = False
    held: list[Message] = field(default_factory=list)

    async def accept(self) -> None:
        self.accepted = True
        await self.release()

    async def release(self) -> None:
        held, self.held = self.held, []
        for message in held:
            await self.send(message)
