"""Which next turns are computed ahead of time, how far each forward goes, and what it may evict.

A *guess* is a chat's history as the template will render it in the next turn. Each *chunk* of it
runs as a request of its own, which starts from the checkpoint that the chunk before has left. So
between two forwards a guess holds nothing, and there is nothing to take back from it.
"""

from collections import OrderedDict

from msgspec import Struct

from sglang_gdn_cache.core.eviction import Checkpoint
from sglang_gdn_cache.core.eviction.victims import Lacks, Victims
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.overload.contexts import Context
from sglang_gdn_cache.core.pace import Pace
from sglang_gdn_cache.core.placement.exact import BY_CHANCE
from sglang_gdn_cache.core.prefix import Namespace
from sglang_gdn_cache.core.recent import remember
from sglang_gdn_cache.core.reporting.reasons import Outcome
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Endings, Request

_LEAST_GAIN = 16
# A guess that is computed costs credit, and repays it if one in three is used. One that was not
# computed earns a little if it comes true, so that an account without credit can recover.
_COST, _USED, _CAME_TRUE, _FIRST_CREDIT, _MOST_CREDIT = 4, 12, 1, 128, 256
_MOST_ANSWERS, _MOST_OPEN, _MOST_ACCOUNTS = 1024, 16384, 4096

_Account = tuple[Namespace | None, bool]
"""A tenant, and whether its conversations are past their first turn.

The tenants for which no guess has come true share the accounts of None.
"""


class _Answer(Struct, gc=False):
    """What the guess that follows a reply needs of its request."""

    namespace: Namespace
    is_later_turn: bool
    deepest: Checkpoint | None
    context: Context | None
    endings: Endings
    turns_before: int
    paused: int


class _Open(Struct, gc=False):
    """A guess whose next turn has not come yet."""

    account: _Account
    is_later_turn: bool
    start: int = 0
    reached: int = 0
    """The guess has computed the tokens from `start` to here. Both are 0 if it has not begun."""


class Guesses:
    def __init__(self, history: History, victims: Victims, stats: Stats, page: int) -> None:
        self._history, self._victims, self._stats, self._page = history, victims, stats, page
        self._answers: OrderedDict[str, _Answer] = OrderedDict()
        self._open: OrderedDict[int, _Open] = OrderedDict()
        """By the name of the landmark at the guess's end."""
        self._credit: OrderedDict[_Account, int] = OrderedDict()
        self.pace = Pace()
        self._spared = 0
        """The tokens that guesses have spared the requests of the step that is being planned."""
        self.ended = 0
        self.stepping_stone: Checkpoint | None = None
        """The checkpoint that only led to the latest chunk, and leaves once it is unpinned."""

    # Ordinary requests.

    def admitted(self, request: Request) -> None:
        """Count what a template's rewrite costs `request`, and settle a guess that it fulfils."""
        last_message, past_end = request.boundaries.last_message, _past_earlier_end(request)
        if last_message and past_end is not None and abs(past_end) <= BY_CHANCE + self._page:
            known = max(request.kv_matched, request.restored)
            self._stats.rewritten_tokens += max(last_message - known, 0)
        for landmark in self._history.trail(request) if self._open else ():
            if (guess := self._open.pop(landmark.name, None)) is not None:
                self._came_true(guess, request)

    def answered(self, request: Request) -> None:
        """Allow one guess after the reply to `request`."""
        past_end = _past_earlier_end(request)
        answer = _Answer(
            request.namespace,
            past_end is not None and past_end >= -BY_CHANCE,
            self._victims.deepest_of(request),
            request.context,
            request.endings,
            request.turns_before,
            request.paused,
        )
        remember(self._answers, request.name, answer, _MOST_ANSWERS)

    def planned(self, decoding: bool, prefill: int, is_chunk: bool) -> None:
        """Count a step, which is a prefill of this many tokens unless that is 0."""
        if decoding and prefill:
            self.pace.stalled(None if is_chunk else prefill + self._spared)
        elif decoding:
            self.pace.decoded()
        self._spared = 0

    def cancel(self) -> None:
        """Allow no guess after the replies so far."""
        self._answers.clear()

    def expects(self, answered: str) -> bool:
        return answered in self._answers

    # A guess.

    def add(self, guess: Request, answered: str) -> bool:
        """Record a guess that has just been matched. False if it is not to be computed."""
        answer = self._answers.pop(answered)
        if answer.namespace != guess.namespace:
            return self.end(Outcome.CANCELLED)
        if guess.prompt_length - guess.kv_matched <= _LEAST_GAIN:
            return self.end(Outcome.NOT_NEEDED)
        account: _Account = answer.namespace, answer.is_later_turn
        if account not in self._credit:
            account = None, answer.is_later_turn
        remember(self._open, self._name(guess), _Open(account, answer.is_later_turn), _MOST_OPEN)
        if self._credit.get(account, _FIRST_CREDIT) < _COST:
            return self.end(Outcome.NO_RETURNS)
        guess.context, guess.endings = answer.context, answer.endings
        guess.turns_before, guess.paused = answer.turns_before, answer.paused
        guess.resumed = guess.kv_matched
        self._victims.outdate(answer.deepest, guess.kv_matched + BY_CHANCE)
        return True

    def chunk_end(self, guess: Request, hit: int, most: int) -> int | None:
        """Where a chunk of up to `most` tokens from `hit` on ends. None if the guess is over."""
        record = self._open.get(self._name(guess))
        if record is None or guess.kv_matched >= guess.prompt_length - 1:
            self.end(Outcome.OVERTAKEN)
        elif hit < record.reached:
            self.end(Outcome.NO_ROOM)  # Its last chunk has been evicted already.
        elif not record.reached and self._credit.get(record.account, _FIRST_CREDIT) < _COST:
            self.end(Outcome.NO_RETURNS)
        else:
            return min(hit + max(most // self._page, 1) * self._page, guess.prompt_length)
        return None

    def make_room(self, guess: Request, hit: int, lacks: Lacks) -> bool:
        """Evict what is worth less than `guess`, until nothing is lacking. False if it still is."""
        record = self._open[self._name(guess)]
        gain = guess.prompt_length - (record.start if record.reached else hit)
        return self._victims.evict_for(guess, gain, lacks) or self.end(Outcome.NO_ROOM)

    def computed(self, chunk: Request) -> None:
        """Record that a chunk has left its checkpoint."""
        guess, end = chunk.guess, chunk.prompt_length
        assert guess is not None
        self._stats.ahead_tokens += end - chunk.restored
        self._stats.ahead_forwards += 1
        if end == guess.prompt_length:
            self.end(Outcome.COMPUTED)
        if (record := self._open.get(self._name(guess))) is None:
            return
        if not record.reached:
            record.start = chunk.restored
            self._earn(record.account, -_COST)
        elif (own := self._victims.deepest_of(chunk)) and own.depth - own.gain == record.reached:
            self.stepping_stone = own.parent
        record.reached = end

    def tidy(self) -> None:
        assert self.stepping_stone is not None
        if self._victims.policy.checkpoints.get(self.stepping_stone.key) is self.stepping_stone:
            self._victims.discard(self.stepping_stone)
        self.stepping_stone = None

    def end(self, outcome: Outcome) -> bool:
        """Count a guess as over. It returns False, which the callers pass on."""
        self._stats.ahead_guesses[outcome] += 1
        self.ended += 1
        return False

    def _came_true(self, guess: _Open, request: Request) -> None:
        saved = max(min(request.restored, guess.reached) - guess.start, 0)
        self._stats.ahead_tokens_saved += saved
        self._spared += saved
        earned = _USED if saved else 0 if guess.reached else _CAME_TRUE
        for account in dict.fromkeys([guess.account, (request.namespace, guess.is_later_turn)]):
            self._earn(account, earned)

    def _earn(self, account: _Account, change: int) -> None:
        credit = min(self._credit.get(account, _FIRST_CREDIT) + change, _MOST_CREDIT)
        remember(self._credit, account, credit, _MOST_ACCOUNTS)

    def _name(self, guess: Request) -> int:
        return self._history.at(guess, guess.prompt_length).name


def _past_earlier_end(request: Request) -> int | None:
    """How far past the end of the prompt that it continues `request` has parted, if it does."""
    if request.turn is None or request.continues is None:
        return None
    return request.turn.outline.start - request.continues.outline.end
