"""Where a prompt's messages begin, by markers learned from the chat template."""

import logging
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sglang_gdn_cache.core import Boundaries
from sglang_gdn_cache.engine.frontend import Json

logger = logging.getLogger(__name__)

Tokens = tuple[int, ...]
Message = tuple[str, str] | Json
"""A role and a content, or a message in full."""

# A probe's contents. No template holds them, and trimming leaves them whole.
_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP = "ProbeS0", "ProbeQ1", "ProbeA2", "ProbeQ3"
_REASONING, _RESULT = "ProbeR4", "ProbeT5"
_MOST_SPECIALS = 256
"""How many special tokens are listed from a prompt's end: about 25 steps of a tool loop."""


class Tokenizer(Protocol):
    """What is used of a tokenizer from `transformers`."""

    added_tokens_decoder: Mapping[int, object]
    all_special_ids: Sequence[int]
    bos_token_id: int | None

    def encode(self, text: str, add_special_tokens: bool = True) -> Sequence[int]: ...
    def decode(self, token_ids: Sequence[int]) -> str: ...
    def apply_chat_template(self, conversation: Sequence[object], **options: object) -> object: ...


@dataclass(frozen=True)
class Markers:
    """The tokens that open a message of each role, and those that close a reply.

    An opener begins with a special token, which no neighbouring text can merge with. Any
    message that begins with one of those tokens counts, whatever its role.
    """

    system: Tokens = ()
    user: Tokens = ()
    assistant: Tokens = ()
    reply_end: Tokens = ()
    reply_header: Tokens = field(default=(), kw_only=True)
    """As much of a generation prompt as stays when the reply has become a past one."""
    tool_result: Tokens | None = None
    """Opens a tool's result, which may look like a user's message up to there.

    None unless the template keeps reasoning through a tool loop and drops it at the next query.
    """
    special: bytes = field(default=b"", kw_only=True, compare=False)
    """Whether each id from `least_special` on is a special token's. The last is none."""
    least_special: int = field(default=0, kw_only=True)

    @classmethod
    def learn(cls, tokenizer: Tokenizer | None, override: str | None = None) -> Self:
        """Read the markers off rendered probes. Without a usable template they find no message.

        `override` is the server's --chat-template. Only a Jinja file can be rendered here.
        """
        bare = cls()
        if tokenizer is not None and (ids := sorted(_special_ids(tokenizer))):
            special = np.isin(range(ids[0], ids[-1] + 2), ids).tobytes()
            bare = cls(special=special, least_special=ids[0])
        try:
            template = None
            if override and override.endswith(".jinja"):
                template = Path(override).read_text()
            elif override:
                logger.warning("Message boundaries follow the tokenizer, not %s.", override)
            probe = _Probe(tokenizer, template)
            markers = cls(*probe.markers(), special=bare.special, least_special=bare.least_special)
            return replace(markers, reply_header=probe.reply_header(markers.assistant))
        # A template is a program of the model's, and may raise anything.
        except Exception as error:
            logger.warning("No checkpoints at message boundaries: %s", error)
            return bare

    def find(self, token_ids: "array[int]") -> Boundaries:
        if not self.special or not token_ids:
            return Boundaries()
        ids = np.frombuffer(token_ids, dtype=np.int64)
        depths = (ids >= self.least_special).nonzero()[0]
        special = np.frombuffer(self.special, dtype=np.bool_)
        depths = depths[special.take(ids[depths] - self.least_special, mode="clip")]
        latest = depths[: -_MOST_SPECIALS - 1 : -1]
        specials = np.array((latest, ids[latest]), dtype=np.int32).tobytes("F")
        if not self.user or not len(starts := depths[self._starts(ids[depths])]):
            return Boundaries(specials=specials)
        messages = starts[:-1] if self._is_open_reply(ids[starts[-1] :]) else starts
        last = tuple(ids[starts[-1] :][: len(self.reply_header)].tolist())
        return Boundaries(
            reply_header=_shared(last, self.reply_header) if len(messages) < len(starts) else 0,
            system_end=self._system_end(ids, starts),
            last_message=int(messages[-1]) if len(messages) else None,
            reply_start=int(starts[-1]) if len(messages) < len(starts) else None,
            query_end=self._query_end(ids, messages),
            specials=specials,
        )

    def in_reply(self, token_ids: "array[int]", depth: int) -> bool:
        """Whether the first `depth` tokens end inside one of the model's replies."""
        if not self.user:
            return False
        ids = np.frombuffer(token_ids, dtype=np.int64)
        starts = self._starts(ids[:depth])
        return bool(len(starts)) and _begins(ids[starts[-1] :], self.assistant)

    def _query_end(self, ids: NDArray[np.int64], messages: NDArray[np.intp]) -> int | None:
        """The end of the first reply's header after the user's last query, if there is one."""
        if self.tool_result is None:
            return None
        others = self.tool_result
        end = None
        for start in messages[::-1].tolist():
            if _begins(ids[start:], self.user) and not (others and _begins(ids[start:], others)):
                return end
            end = start + len(self.reply_header)
        return None

    def _starts(self, ids: NDArray[np.int64]) -> NDArray[np.intp]:
        found = ids == self.user[0]
        for token in {*self.system[:1], self.assistant[0]} - {self.user[0]}:
            found |= ids == token
        return found.nonzero()[0]

    def _is_open_reply(self, message: NDArray[np.int64]) -> bool:
        closed = bool(self.reply_end) and self.reply_end[0] in message
        return _begins(message, self.assistant) and not closed

    def _system_end(self, ids: NDArray[np.int64], starts: NDArray[np.intp]) -> int | None:
        first = ids[starts[0] :]
        if _begins(first, self.user) or _begins(first, self.assistant):
            # Some templates put the system prompt here with no marker. One token is a BOS.
            return int(starts[0]) if starts[0] > 1 else None
        # A first message of any other role, such as a list of tools, is part of the preamble.
        rest = starts[1:]
        if self.system:
            heads = ids.take(rest[:, None] + np.arange(len(self.system)), mode="clip")
            rest = rest[(heads != self.system).any(axis=1)]
        return int(rest[0]) if len(rest) else None


def _special_ids(tokenizer: Tokenizer) -> set[int]:
    return set(tokenizer.added_tokens_decoder) | set(tokenizer.all_special_ids)


def _begins(ids: NDArray[np.int64], opener: Tokens) -> bool:
    return tuple(ids[: len(opener)].tolist()) == opener


class _Probe:
    """Renders short chats, and takes the markers from the text between their contents."""

    def __init__(self, tokenizer: Tokenizer | None, template: str | None) -> None:
        if tokenizer is None or not (template or getattr(tokenizer, "chat_template", None)):
            raise ValueError("the server has no tokenizer with a chat template")
        self._tokenizer, self._template = tokenizer, template
        self._special = _special_ids(tokenizer)

    def markers(self) -> tuple[Tokens, Tokens, Tokens, Tokens, Tokens | None]:
        chat = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _FOLLOW_UP)]
        text = self._render(chat)
        # What follows a message both at the end and in mid-chat closes it; the rest opens the next.
        question_end, assistant = self._split(
            _between(text, _QUESTION, _ANSWER), self._render(chat[:1]).partition(_QUESTION)[2]
        )
        reply_end, user = self._split(
            _between(text, _ANSWER, _FOLLOW_UP), self._render(chat[:2]).partition(_ANSWER)[2]
        )
        prompt = self._render(chat[:1], add_generation_prompt=True).partition(_QUESTION)[2]
        # Some templates open the reply as they close the question, asked to or not.
        assistant = self._as_prompted(assistant, prompt) or self._as_prompted(question_end, prompt)
        if not user or not assistant:
            raise ValueError("the chat template does not open its messages with special tokens")
        return self._system(user), user, assistant, reply_end, self._tool_result(user)

    def _tool_result(self, user: Tokens) -> Tokens | None:
        call = {"id": "probe0000", "type": "function", "function": {"name": "f", "arguments": {}}}
        loop: list[Message] = [
            ("user", _QUESTION),
            {"role": "assistant", "content": _ANSWER, "tool_calls": [call]}
            | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _REASONING),
            {"role": "tool", "tool_call_id": call["id"], "content": _RESULT},
        ]
        try:
            during = self._render(loop, add_generation_prompt=True)
            after = self._render([*loop, ("assistant", "."), ("user", _FOLLOW_UP)])
            gap = self._encode(_between(during, _ANSWER, _RESULT))
        except Exception:  # The template has no tools.
            return None
        if after.startswith(during.partition(_RESULT)[0]):
            return None
        # From the last place where a user's message seems to open, to the last special token.
        opens = [i for i in range(len(gap)) if gap[i : i + len(user)] == user]
        opener = list(gap[opens[-1] :]) if opens else []
        while opener and opener[-1] not in self._special:
            opener.pop()
        return tuple(opener) if len(opener) > len(user) else ()

    def _system(self, user: Tokens) -> Tokens:
        try:
            text = self._render([("system", _SYSTEM), ("user", _QUESTION)])
        except Exception:  # The template has no system role.
            return ()
        head = self._encode(text.partition(_SYSTEM)[0])
        # Some tokenizers name the token that opens every message as their BOS.
        if head[:1] == (self._tokenizer.bos_token_id,) != user[:1]:
            head = head[1:]
        opener = self._marker(head)
        return opener if _SYSTEM in text and opener != user else ()

    def reply_header(self, opener: Tokens) -> Tokens:
        chat = [("user", _QUESTION)]
        texts = [self._render(chat, add_generation_prompt=True)]
        # White space at a reply's start may merge with the header's last token.
        for answer in _ANSWER, "\n" + _ANSWER:
            texts.append(self._render([*chat, ("assistant", answer), ("user", _FOLLOW_UP)]))
        prompt, *past = (self._encode(text.partition(_QUESTION)[2]) for text in texts)
        kept = prompt[: min(_shared(prompt, each) for each in past)]
        starts = [i for i in range(len(kept)) if kept[i : i + len(opener)] == opener]
        return kept[starts[0] :] if starts else opener

    def _split(self, gap: str, closing: str) -> tuple[Tokens, Tokens]:
        tokens = self._encode(gap)
        shared = _shared(tokens, self._encode(closing))
        return self._marker(tokens[:shared]), self._marker(tokens[shared:])

    def _as_prompted(self, opener: Tokens, prompt: str) -> Tokens:
        """Cut `opener` to what a past reply and a generation prompt have in common."""
        tokens = self._encode(prompt)
        if not opener or opener[0] not in tokens:
            return ()
        return opener[: _shared(opener, tokens[tokens.index(opener[0]) :])]

    def _marker(self, tokens: Sequence[int]) -> Tokens:
        """From the first special token up to any white space, which may merge with content."""
        marker = dropwhile(lambda token: token not in self._special, tokens)
        return tuple(takewhile(lambda token: self._tokenizer.decode([token]).strip(), marker))

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _render(self, chat: Sequence[Message], add_generation_prompt: bool = False) -> str:
        messages = [m if isinstance(m, dict) else {"role": m[0], "content": m[1]} for m in chat]
        return str(
            self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        )


def _shared(a: Tokens, b: Tokens) -> int:
    return sum(takewhile(bool, map(int.__eq__, a, b)))


def _between(text: str, before: str, after: str) -> str:
    if before not in text or after not in text:
        raise ValueError("the chat template drops the content of a message")
    return text.partition(before)[2].partition(after)[0]
