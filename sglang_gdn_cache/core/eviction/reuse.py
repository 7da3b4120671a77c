"""Which wanted saves a later prompt came back to, whether or not they were still cached.

The record does not depend on what was kept, so evicting a kind of checkpoint early does not make
that kind look useless. A *tick* is one admitted request.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable

from msgspec import Struct

from sglang_gdn_cache.core.eviction.survival import AGES, Cohort, Survival
from sglang_gdn_cache.core.history import TRAIL, History
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.recent import remember
from sglang_gdn_cache.core.request import Endings, Request

MAX_CLAIMS = 1 << 16
_MAX_CONVERSATIONS = 1 << 14
# Claims are aged for this many ticks at once: where there is time, and in any case.
_AGING_TICKS, _MOST_TICKS_BEHIND = 8, 16
DROUGHT = 128
"""After this many answers in a row with no claim's first reuse, prompts are taken for one-offs."""
_ENDS_A_TURN = (Place.PROMPT, Place.MESSAGE, Place.LEARNED, Place.DECODE, Place.REPLY)


class Claim(Struct, eq=False, gc=False):
    """A prefix at which a save was wanted."""

    name: int
    """That of its landmark."""
    depth: int
    place: Place
    turn: int
    cohort: Cohort
    uses: int = 0
    is_superseded: bool = False
    is_guess: bool = False
    born: int = 0
    life: int = 0
    """The number of the current wait for a reuse, which tells stale entries in `_aging`."""
    age: int = 0
    """An index into AGES."""
    holder: int | None = None
    """The checkpoint at which this claim's next request would restore."""
    endings: Endings | None = None
    """The claims for the next turn of the request that made this one, until that turn comes."""


class ReuseLog:
    def __init__(self, history: History, on_change: Callable[[int], None]) -> None:
        """`on_change` is given the holder of each claim whose rate has changed."""
        self._history, self._on_change = history, on_change
        self._survival = Survival()
        self.untaught = self._survival.untaught
        """The cohort of the one-off prompts of a drought."""
        self._clock = self._aged = 0
        self.unreturned = 0
        """The requests that have ended since a claim was last reused for the first time."""
        self._claims: OrderedDict[int, Claim] = OrderedDict()
        self._latest: OrderedDict[int, Endings] = OrderedDict()
        """The claims of the latest turn of each conversation that clients have named."""
        # Claims reach each age in the order of their birth, so aging needs no scan.
        # The last age has no end, and so no queue.
        self._aging: list[deque[tuple[int, int, Claim]]] = [deque() for _ in AGES[1:]]

    def rate(self, *claims: Claim) -> float:
        """The reuses that `claims` together are expected to bring, for each tick held."""
        total = 0.0
        for claim in claims:
            cohort, age = claim.cohort, claim.age
            total += cohort.rates[age] if age in cohort.rates else self._survival.rate(cohort, age)
        return total

    @property
    def in_drought(self) -> bool:
        return self.unreturned >= DROUGHT

    def chance(self, claim: Claim) -> float:
        return self._survival.chance(claim.cohort, claim.age)

    def admit(self, request: Request) -> None:
        self._clock += 1
        self._survival.tick()
        if self._clock - self._aged > _MOST_TICKS_BEHIND:
            self.age()
        request.tick = self._clock
        for landmark in self._history.trail(request):
            if landmark.name in self._claims and landmark.depth < request.prompt_length:
                claim = self._claims[landmark.name]
                if claim.uses or not claim.is_guess:
                    self._reuse(claim, request)
                    break
                self._came_true(claim)
        if request.conversation is not None:
            self._follow(hash((request.seed, request.conversation)), request.endings)

    def passed(self, request: Request, depth: int) -> list[Claim]:
        """The claims deeper than `depth` that `request` had passed at its admission."""
        claims, trail = self._claims, request.trail[:TRAIL]
        return [claims[at.name] for at in trail if at.depth > depth and at.name in claims]

    def _reuse(self, claim: Claim, request: Request) -> None:
        request.resumed, request.paused = claim.depth, self._clock - claim.born + 1
        if claim.uses < 2 and claim.place in _ENDS_A_TURN:
            request.turns_before = claim.turn + 1
        claim.cohort.leave(claim.age, reused=True)
        claim.uses += 1
        if claim.uses == 1:
            self.unreturned = 0
        if claim.uses == 1 and claim.place in _ENDS_A_TURN:
            self._supersede(claim)
        else:
            self._start(claim, self._survival.cohort(("used", _octave(claim.uses, 6), claim.place)))

    def _came_true(self, guess: Claim) -> None:
        """Count the use of a guess. The claim before it counts too, as it would have without it."""
        guess.cohort.leave(guess.age, reused=True)
        guess.uses, guess.endings = 1, None
        self._start(guess, self._survival.cohort(("superseded", guess.place, True)), True)

    def release_all(self) -> None:
        """Take every claim from its holder, since the checkpoints are gone."""
        for claim in self._claims.values():
            claim.holder = None

    def claim(self, request: Request, depth: int, place: Place, is_guess: bool = False) -> Claim:
        """The claim of this prefix. One that was never reused starts its wait again."""
        name = self._history.at(request, depth).name
        claim = self._claims.get(name)
        if claim is not None and (claim.uses or claim.born >= request.tick):
            return claim
        # One-offs would teach that nothing is worth keeping, and the next chats would miss.
        survival, is_one_off = self._survival, self.in_drought and place is Place.PROMPT
        features = _features(request, "guess" if is_guess else place)
        cohort = survival.untaught if is_one_off else survival.cohort(*features)
        if claim is None:
            claim = self._claims[name] = Claim(name, depth, place, request.turns_before, cohort)
            claim.is_guess = is_guess
        else:
            claim.cohort.leave(claim.age, reused=False)
        if place in _ENDS_A_TURN:
            claim.endings = request.endings
            request.endings.names += (name,)
        self._start(claim, cohort)
        if len(self._claims) > MAX_CLAIMS:
            self._forget(self._claims.popitem(last=False)[1])
        return claim

    def _forget(self, claim: Claim) -> None:
        claim.cohort.leave(claim.age, reused=False)
        claim.life, claim.age, claim.endings = 0, len(AGES) - 1, None
        if claim.holder is not None:
            self._on_change(claim.holder)

    def _supersede(self, used: Claim) -> None:
        """Devalue the claims of a turn whose successor has come, and will save deeper."""
        endings, used.endings = used.endings or Endings(), None
        self._start(used, self._survival.cohort(("superseded", used.place, True)), True)
        for claim in map(self._claims.get, endings.names):
            if claim is not None and claim.endings is endings and not claim.uses:
                claim.endings = None
                claim.cohort.leave(claim.age, reused=False)
                self._start(claim, self._survival.cohort(("superseded", claim.place, False)), True)

    def _follow(self, conversation: int, endings: Endings) -> None:
        """Set apart the claims of a conversation's last turn, if the new one did not continue it.

        An agent that compacts its history leaves them for good. Whether others come back, as
        when a name stands for several conversations, is learned like any chance of reuse.
        """
        last = self._latest.get(conversation)
        for claim in map(self._claims.get, last.names if last else ()):
            if claim is not None and claim.endings is last and not claim.uses:
                claim.cohort.leave(claim.age, reused=False)
                self._start(
                    claim, self._survival.cohort(("left", claim.place, _octave(claim.turn, 3)))
                )
        remember(self._latest, conversation, endings, _MAX_CONVERSATIONS)

    def _start(self, claim: Claim, cohort: Cohort, is_superseded: bool = False) -> None:
        claim.cohort, claim.age, claim.born = cohort, 0, self._clock
        claim.life += 1
        claim.is_superseded = is_superseded
        cohort.enter()
        self._claims.move_to_end(claim.name)
        self._aging[0].append((self._clock, claim.life, claim))
        if claim.holder is not None:
            self._on_change(claim.holder)

    def age(self) -> None:
        """Bring every claim's age up to the clock, if enough ticks have passed."""
        if self._clock - self._aged < _AGING_TICKS:
            return
        self._aged = self._clock
        last = len(self._aging)
        for age, queue in enumerate(self._aging):
            while queue and queue[0][0] + AGES[age + 1] <= self._clock:
                entry = _, life, claim = queue.popleft()
                if life == claim.life:
                    claim.cohort.survive(age)
                    claim.age = age + 1
                    if claim.age < last:
                        self._aging[claim.age].append(entry)
                    if claim.holder is not None:
                        self._on_change(claim.holder)


def _octave(count: int, most: int) -> int:
    return most if count >> most else count.bit_length()


def _features(request: Request, place: str) -> tuple[tuple[Hashable, ...], tuple[int, ...]]:
    """The kind of a new claim, and its traits: the request's new tokens and its last pause."""
    new_tokens = request.prompt_length - request.resumed
    traits = _octave(new_tokens >> 8, 8) // 2, (_octave(request.paused, 12) + 1) // 2
    return (place, _octave(request.turns_before, 3)), traits
