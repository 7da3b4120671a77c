"""Has a server save each kind of checkpoint, finds where it lies, and scores hits on it.

A reply does not name the kind of checkpoint that it hit. So each kind is looked for in a range of
depths where no other lies, under a salt that nothing else has used.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from sglang_gdn_cache.cli.remote import RemoteError
from sglang_gdn_cache.cli.verify.conversations import BUILT_IN, Conversation
from sglang_gdn_cache.cli.verify.endpoint import Endpoint, Logprobs, Reply, Row, Tokens, fresh_salt
from sglang_gdn_cache.core.placement.exact import RANK, Place
from sglang_gdn_cache.core.reporting.reasons import Reason

# A wrong state shows most in the first tokens after it, and may fade from there.
_TAIL_TOKENS = 9
_TAILS = 3
# A full cache may skip a save, or evict it at once.
_ATTEMPTS = 3
# Off the kernels' grid of 64 tokens, where a snapshot has the most to do.
_OFF_GRID = 37
# The coarsest grid on which a model's layers take snapshots.
_GRID = 256
_TOO_SHORT = "the server takes no prompt that is long enough"


@dataclass(frozen=True)
class Hit:
    place: Place
    prefix: Tokens
    """The tokens that the checkpoint holds."""
    scored: list[tuple[Tokens, Logprobs]]
    """Some tails, each with the logprobs that it got straight after the restore."""


@dataclass(frozen=True)
class Unreached:
    place: Place
    why: str
    by_chance: bool = False
    """Whether another attempt may reach it."""


Outcome = Hit | Unreached


class Search:
    def __init__(self, server: Endpoint) -> None:
        self._server = server
        self._text = server.tokenize(prompt=BUILT_IN.text, add_special_tokens=False)
        starts = (index * len(self._text) // _TAILS for index in range(_TAILS))
        self._tails = [self._plain(_TAIL_TOKENS, start) for start in starts]
        self._page: int = server.info["page_size"]
        self._longest: int = server.info["max_req_input_len"]
        self._depth = max(self._page, _GRID) + _OFF_GRID
        """Deep enough for a checkpoint, and far enough to keep the prompt's own one apart."""

    def _plain(self, length: int, start: int = 0) -> Tokens:
        """Text with no chat markers, so that it gets no checkpoints at messages."""
        return list(itertools.islice(itertools.cycle(self._text), start, start + length))

    def in_plain_text(self) -> list[Outcome]:
        """The kinds that do not depend on a chat template."""
        kinds = {
            Place.HINT: self._hint,
            Place.BRANCH: self._branch,
            Place.LEARNED: self._learned,
            Place.PART: self._part,
            Place.CHUNK: self._chunk,
        }
        return _persist(kinds, lambda wanted: (kinds[place](fresh_salt()) for place in wanted))

    def in_chat(self, conversation: Conversation) -> list[Outcome]:
        """The kinds that one turn of `conversation` leaves, in its prompt and in its reply."""
        prompt = self._render(conversation, conversation.messages)
        interval = self._server.info["mamba_track_interval"]
        tracked = ((len(prompt) + 1) // interval + 1) * interval
        # No deeper than these. The reply goes on past its tracked state, into another page.
        limits = {
            Place.PROMPT: len(prompt) - 1,
            Place.DECODE: tracked,
            Place.REPLY: tracked + self._page + _OFF_GRID // 2,
        }
        if limits[Place.REPLY] + _TAIL_TOKENS >= self._longest:
            raise RemoteError(
                f"With {len(prompt):,} tokens, {conversation.name} leaves no room for a reply "
                f"in the {self._longest:,} that the server takes."
            )
        absent: list[Outcome] = []
        for place, index, why in _messages(conversation):
            if index is None:
                absent.append(Unreached(place, why))
            else:
                limits[place] = self._start_of(conversation, index, prompt)
        return absent + _persist(limits, lambda wanted: self._turn(prompt, limits, wanted))

    def _turn(
        self, prompt: Tokens, limits: dict[Place, int], wanted: Collection[Place]
    ) -> Iterator[Outcome]:
        salt, new_tokens = fresh_salt(), limits[Place.REPLY] + 1 - len(prompt)
        tokens = prompt + self._server.generate(prompt, salt, new_tokens).output
        # The deepest first, and never again beyond a restore: a request leaves checkpoints there.
        order = sorted(limits, key=lambda place: (limits[place], RANK[place]), reverse=True)
        for place, above in zip(order, [*(limits[place] for place in order[1:]), 0], strict=True):
            if place in wanted:
                tokens = tokens[: limits[place]]
                found = self._probe(tokens, salt)
                tokens = tokens[: found.cached]
                least = max(above, limits[place] - self._depth)
                yield (
                    self._score(place, tokens, salt)
                    if len(tokens) > least
                    else _missed(place, found)
                )

    def _hint(self, salt: str) -> Outcome:
        self._server.generate(self._plain(2 * self._depth), salt, hints=[self._depth])
        return self._find(Place.HINT, self._plain(self._depth), salt)

    def _branch(self, salt: str) -> Outcome:
        shared = self._plain(self._depth)
        for start in 0, _OFF_GRID:
            self._server.generate(shared + self._plain(self._depth, start), salt)
        return self._find(Place.BRANCH, shared, salt)

    def rung(self) -> Outcome:
        """A rung is tried only once, since each attempt leaves fewer slots free."""
        shared, salt = self._plain(2 * self._depth), fresh_salt()
        if len(shared) + 2 * _OFF_GRID >= self._longest:
            return Unreached(Place.RUNG, _TOO_SHORT)
        for start in 0, _OFF_GRID:
            self._server.generate(shared + self._plain(_OFF_GRID, start), salt)
        return self._find(Place.RUNG, shared[: -self._page - _OFF_GRID], salt)

    def _learned(self, salt: str) -> Outcome:
        """Rewrite a prompt's ending once. The second prompt is then saved before its own."""
        first = self._plain(self._depth)
        second = first + self._plain(2 * self._depth, _OFF_GRID)
        if len(second) + self._depth + _OFF_GRID >= self._longest:
            return Unreached(Place.LEARNED, _TOO_SHORT)
        for kept in first, second:
            self._server.generate(kept + self._plain(self._depth), salt)
        return self._find(Place.LEARNED, second, salt, past=len(first))

    def _part(self, salt: str) -> Outcome:
        context = self._plain(self._depth)
        self._server.score([Row(context, self._plain(_GRID), salt)])
        return self._find(Place.PART, context, salt)

    def _chunk(self, salt: str) -> Outcome:
        chunk = self._server.info["chunked_prefill_size"] or 0
        if not 0 < chunk < self._longest - self._depth:
            return Unreached(Place.CHUNK, "the server prefills no prompt in chunks")
        self._server.generate(self._plain(chunk + self._depth), salt)
        return self._find(Place.CHUNK, self._plain(chunk), salt)

    def _render(self, conversation: Conversation, messages: object) -> Tokens:
        try:
            return self._server.tokenize(messages=messages, **conversation.options)
        except RemoteError as error:
            raise RemoteError(f"The server cannot render {conversation.name}. {error}") from None

    def _start_of(self, conversation: Conversation, index: int, prompt: Tokens) -> int:
        """The depth in `prompt` at which a message's own text begins."""
        messages = list(conversation.messages)
        texts = {"content", *messages[index].keys() & {"reasoning_content"}}
        messages[index] = messages[index] | dict.fromkeys(texts, "~")
        same = map(operator.eq, prompt[:-1], self._render(conversation, messages))
        return sum(itertools.takewhile(bool, same))

    def _find(self, place: Place, tokens: Tokens, salt: str, past: int = 0) -> Outcome:
        """Score the deepest checkpoint in `tokens`. If it is `past` that depth, it is this kind."""
        found = self._probe(tokens, salt)
        return (
            self._score(place, tokens[: found.cached], salt)
            if found.cached > past
            else _missed(place, found)
        )

    def _probe(self, tokens: Tokens, salt: str) -> Reply:
        return self._server.score([Row(tokens, self._tails[0], salt)])[0]

    def _score(self, place: Place, prefix: Tokens, salt: str) -> Outcome:
        replies = self._server.score([Row(prefix, tail, salt) for tail in self._tails])
        if any(reply.cached != len(prefix) for reply in replies):
            return Unreached(place, "it was evicted between two requests", by_chance=True)
        scored = [(tail, reply.logprobs) for tail, reply in zip(self._tails, replies, strict=True)]
        return Hit(place, prefix, scored)


def _missed(place: Place, reply: Reply) -> Unreached:
    lost = reply.reason in (Reason.EVICTED, Reason.SAVE_SKIPPED, Reason.NOT_LOADED)
    why = f"the server reports {reply.reason}" if lost else "the server kept none there"
    return Unreached(place, why, by_chance=True)


def _persist(
    places: Collection[Place], attempt: Callable[[Collection[Place]], Iterator[Outcome]]
) -> list[Outcome]:
    """The outcome for each place, after further attempts at those that were missed by chance."""
    outcomes: dict[Place, Outcome] = {}
    for _ in range(_ATTEMPTS):
        outcomes |= {outcome.place: outcome for outcome in attempt(places)}
        places = [o.place for o in outcomes.values() if isinstance(o, Unreached) and o.by_chance]
        if not places:
            break
    return list(outcomes.values())


def _messages(conversation: Conversation) -> Iterator[tuple[Place, int | None, str]]:
    """The message at whose start each kind lies, and what is amiss if there is none."""
    roles = [message["role"] for message in conversation.messages]
    first, last = roles.index("user"), len(roles) - 1
    query = last - roles[::-1].index("user")
    has_system = first > 0 or "tools" in conversation.options
    yield Place.SYSTEM, first if has_system else None, "no conversation has a system prompt"
    yield (
        Place.QUERY,
        query + 1 if query + 1 < last else None,
        "no conversation ends in a tool loop",
    )
    yield Place.MESSAGE, last if last > first else None, "no conversation has a second turn"
