"""Reads the Weka format of kv-cache-tester and AgentX: one JSON object for each agent's session.

A session lists its requests, and its sub-agents with theirs. A block's id means nothing in another
session. A pause runs from the recorded end of a request to the start of the next. The first turn
that was recorded after a sub-agent's end waits for that sub-agent, and earlier turns do not.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, TextIO

import msgspec

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.blocks import BlockRequest, link, prefix_ids
from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS, SESSION_SECONDS, Cue, Request

logger = logging.getLogger(__name__)

MAX_SESSION = 256 << 20
"""The most characters in one session's JSON."""
# In Qwen's chat template, a generation prompt has 5 tokens, of which the next turn keeps 3. A
# message has 5 around its content.
GENERATION_PROMPT, REPLY_HEADER, _AROUND_A_MESSAGE = 5, 3, 5
_MAIN = 0

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_REQUEST_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with `requests` of its own."""

    t: _Time
    prompt_len: _Tokens | None = msgspec.field(default=None, name="in")
    output_len: _Tokens | None = msgspec.field(default=None, name="out")
    hash_ids: list[int] = []
    api_time: _Time | None = None
    duration_ms: _Time | None = None
    requests: "list[_Entry] | None" = None


class _File(msgspec.Struct):
    requests: list[_Entry]
    id: str | int = ""
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_REQUEST_TOKENS)] = 64
    hash_id_scope: Literal["local"] = "local"


@dataclass(frozen=True)
class Client:
    """How the sessions are sent."""

    context_length: int = MAX_REQUEST_TOKENS
    """A session that ever outgrows this is left out, as by AgentX's --max-context-length."""
    chats: bool = False
    """Whether prompts are chats of whole blocks, as AgentX's are."""


class Session(NamedTuple):
    name: str
    requests: list[Request]
    """Their times and indices count from the session's start. Empty if it is left out."""


class _Call(NamedTuple):
    start: float
    agent: int
    entry: _Entry

    @property
    def end(self) -> float:
        return self.start + max(self.entry.api_time or 0, 0)


def recognises(head: str) -> bool:
    return bool(re.search(r'"requests"\s*:\s*\[', head)) and '"input_length"' not in head


def read(text: TextIO, keep_replies: bool, client: Client) -> Iterator[Session]:
    """Read a file of one session, or of one on each line."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_SESSION + 1), ""), 1):
        if not (content := line.strip("\ufeff\x1a \t\r\n")):
            continue
        try:
            if not content.endswith("}") and len(line) <= MAX_SESSION:
                content += "\n" + text.read(MAX_SESSION).rstrip("\x1a")
            if len(content) > MAX_SESSION:
                raise ValueError(f"it is over the limit of {MAX_SESSION >> 20} MiB")
            file = msgspec.json.decode(content, type=_File, strict=False)
            yield Session(str(file.id), _requests(file, keep_replies, client))
        except (ValueError, RecursionError) as error:
            raise ReplayError(f"the session at line {number}: {error}") from error


def merged(sessions: list[Session]) -> list[Request]:
    """Join sessions into one trace. They start SESSION_SECONDS apart, in the order of their ids."""
    kept = sorted((each for each in sessions if each.requests), key=lambda each: each.name)
    if left_out := len(sessions) - len(kept):
        logger.warning("Left out %d sessions that are empty or outgrow the context.", left_out)
    order = sorted(
        (number * SESSION_SECONDS + request.seconds - session.requests[0].seconds, number, own)
        for number, session in enumerate(kept)
        for own, request in enumerate(session.requests)
    )
    index = {(number, own): at for at, (_, number, own) in enumerate(order)}
    trace = []
    for seconds, number, own in order:
        request = kept[number].requests[own]
        assert request.cue is not None
        after = tuple((index[number, earlier], pause) for earlier, pause in request.cue.after)
        source = index.get((number, request.source), -1)
        cue = request.cue._replace(session=number, after=after)
        trace.append(replace(request, seconds=seconds, source=source, cue=cue))
    return trace


def _requests(file: _File, keep_replies: bool, client: Client) -> list[Request]:
    calls, ends = _calls(file)
    records = [_record(call, file.block_size, client.chats) for call in calls]
    if any(each.prompt_len + each.output_len > client.context_length for each in records):
        return []
    linked = link(records, file.block_size, keep_replies)
    requests = [replace(r, cue=cue) for r, cue in zip(linked, _cues(calls, ends), strict=True)]
    return _as_chats(requests, file.block_size) if client.chats else requests


def _calls(file: _File) -> tuple[list[_Call], dict[int, float]]:
    """Return the requests of all agents in order of time, and when each sub-agent ended."""
    calls, ends = [], {}
    for agent, entry in enumerate(file.requests, 1):
        if entry.requests is None:
            calls.append(_Call(entry.t, _MAIN, entry))
        elif entry.requests:
            # Older files count a sub-agent's times from its own start.
            offset = entry.t if entry.requests[0].t < entry.t - 1e-3 else 0
            own = [_Call(offset + each.t, agent, each) for each in entry.requests]
            calls += own
            ends[agent] = max(call.end for call in own)
            if entry.duration_ms is not None:
                ends[agent] = entry.t + entry.duration_ms / 1000
    return sorted(calls, key=lambda call: call.start), ends


def _record(call: _Call, block_size: int, whole_blocks: bool) -> BlockRequest:
    length, output_len, ids = call.entry.prompt_len, call.entry.output_len, call.entry.hash_ids
    if not length or output_len is None:
        raise ValueError(f'the request at t={call.entry.t:g} needs an "in" above 0 and an "out"')
    if length + output_len > MAX_REQUEST_TOKENS:
        raise ValueError(f"a request is over the limit of {MAX_REQUEST_TOKENS:,} tokens")
    blocks = length // block_size
    length = blocks * block_size if whole_blocks and blocks else length
    return BlockRequest(call.start, length, output_len, prefix_ids(ids[:blocks]))


def _cues(calls: list[_Call], ends: dict[int, float]) -> Iterator[Cue]:
    last = {call.agent: index for index, call in enumerate(calls)}
    latest: dict[int, int] = {}
    for index, call in enumerate(calls):
        # A sub-agent's first request follows the turn that started it.
        after = [latest.get(call.agent, latest.get(_MAIN))]
        if call.agent == _MAIN:
            joined = [
                each for each, end in ends.items() if end <= call.start and last[each] < index
            ]
            after += map(last.get, joined)
            ends = {agent: end for agent, end in ends.items() if agent not in joined}
        latest[call.agent] = index
        pauses = tuple((at, call.start - calls[at].end) for at in after if at is not None)
        yield Cue(0, pauses, call.agent)


def _as_chats(requests: list[Request], block_size: int) -> list[Request]:
    """Add a chat template's tokens, which put the ends of prompts off the pages.

    The client makes a turn's first new blocks a stand-in for the reply, and the rest a user's
    message.
    """
    chats: list[Request] = []
    for request in requests:
        new, shared, reply = request.prompt_len - request.shared, 0, 0
        if request.shared:
            source, chat = requests[request.source], chats[request.source]
            shared = chat.prompt_len - GENERATION_PROMPT + REPLY_HEADER
            if request.shared < source.prompt_len:
                shared -= source.prompt_len - request.shared + _AROUND_A_MESSAGE
            reply = min(-(-source.output_len // block_size) * block_size, max(new - block_size, 0))
        length = shared + new + _AROUND_A_MESSAGE + GENERATION_PROMPT
        chats.append(
            replace(request, prompt_len=length, shared=shared, last_message=shared + reply)
        )
    return chats
