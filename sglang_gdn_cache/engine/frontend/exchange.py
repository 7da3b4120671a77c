"""One HTTP request and its reply, as the cache follows them through SGLang's routes."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from starlette.types import Message

from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.adjustments import Adjustments
from sglang_gdn_cache.engine.frontend.keepalive import KeepAlive
from sglang_gdn_cache.engine.frontend.marks import Mark

REPORT_KEY = "gdn_cache"
"""Where a reply, or its `meta_info`, holds the report."""
SCOPE_KEY = "gdn_cache"
"""Where an ASGI scope holds its exchange."""


class Api(Enum):
    NATIVE = auto()
    VERTEX = auto()
    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    COUNT_TOKENS = auto()
    OLLAMA = auto()
    DECISIONS = auto()
    TRANSCRIPTIONS = auto()
    OTHER = auto()


REPORTING = (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.MESSAGES, Api.OLLAMA)
"""The APIs into whose replies the report is written. SGLang's own carry it in `meta_info`."""


@dataclass(eq=False)
class Exchange:
    """A stream's opening is held until its prompt is accepted, so that it can still be a 400."""

    api: Api
    client: KeepAlive
    adjusted: Adjustments
    body: Json = field(default_factory=dict)
    salt: object = None
    only_warms: bool = False
    hints: dict[Mark, int] = field(default_factory=dict)
    """The hint that each placed mark became."""
    reports: dict[int, Json] = field(default_factory=dict)
    """The report of each choice, by its index."""
    moved: str | None = None
    """A sentence for the reports, on an instruction that SGLang has moved to the top."""
    chat: ChatCompletionRequest | None = None
    """The chat that a Responses request has become, if its next turn is to be guessed."""
    reported: set[int] = field(default_factory=set)
    refusal: str | None = None
    accepted: bool = False
    has_begun: bool = False
    """Whether the request has reached the model. A background response does so after its reply."""
    held: list[Message] = field(default_factory=list)

    async def accept(self) -> None:
        self.accepted = True
        await self.release()

    async def release(self) -> None:
        held, self.held = self.held, []
        for message in held:
            await self.client.send(message)

    def ttls(self) -> list[tuple[int, int]]:
        """The hint and the ttl of each mark that was placed."""
        return [(hint, mark.ttl) for mark, hint in self.hints.items()]


CURRENT: ContextVar[Exchange | None] = ContextVar("gdn_exchange", default=None)
"""The exchange of the running task, for wrappers to which SGLang passes no HTTP request."""
