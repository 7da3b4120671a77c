"""The two ways to send a trace. A load owns the clock, and tells the server when to step."""

import heapq
import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Protocol

from sglang_gdn_cache.replay.results import Outcome, Sent, Setup
from sglang_gdn_cache.replay.simulation.scripts import AgentxScripts, Scripts, Sends, Turn
from sglang_gdn_cache.replay.traces.trace import Trace, prompt_tokens, tokens_of

# A window also ends after this many requests, so that a light trace does not take hours.
WINDOW_REQUESTS = 6000
# How often a server with a queue and a free row retries admission, if nothing else happens.
_LOOK_SECONDS = 1.0
# AgentX moves its timers forward, so that the server never idles for longer.
_LONGEST_IDLE = 10.0


class Server(Protocol):
    def submit(self, sent: Sent) -> None: ...
    def admit(self) -> None: ...
    def decode(self, number: int) -> None: ...


class Replica(Server, Protocol):
    """A single server, with the further methods that a closed loop needs to time its steps."""

    def may_admit(self) -> bool: ...
    def requests(self) -> int: ...
    def decoding(self) -> tuple[int, int]: ...


class Load:
    def __init__(self, trace: Trace, setup: Setup, progress: Callable[[float], object]) -> None:
        """Prepare to send `trace`. `progress` is called with the fraction that is done."""
        self.trace, self.setup, self._progress = trace, setup, progress
        self.now = 0.0
        self.sent: list[Sent] = []
        self._stops: list[tuple[float, int]] = []

    def _send(self, server: Server, index: int, reusable: int, seconds: float, tokens: int) -> None:
        length = self.trace[index].prompt_len
        sent = Sent(len(self.sent), index, length, reusable, seconds, output_len=max(1, tokens))
        self.sent.append(sent)
        server.submit(sent)

    def most_running(self) -> int:
        raise NotImplementedError

    def over(self) -> bool:
        return False

    def prompt(self, sent: Sent) -> array:
        return prompt_tokens(self.trace, sent.index)

    def reply_token(self, sent: Sent) -> int:
        return sent.index

    def conversation(self, sent: Sent) -> int | None:
        """The name that the client gives the conversation of `sent` in a header, if it does."""
        return None

    def prefilled(self, rows: Sequence[tuple[int, int]], steps: int) -> float:
        """Account for a prefill of `rows`, and return the time of its first tokens."""
        raise NotImplementedError

    def transferred(self, size: int, stalls: bool) -> None:
        """Account for `size` bytes to or from the host. With `stalls`, the next step waits."""
        raise NotImplementedError

    def plan_stop(self, number: int, steps: int, first: bool) -> None:
        """Have the server decode request `number` once it has taken this many more steps."""
        raise NotImplementedError

    def answered(self, sent: Sent) -> None:
        """Record that a request has finished, or was refused."""


class OpenLoop(Load):
    """Sends requests at the trace's times. Each takes as long whatever it hits.

    A request that does not fit waits, first come first served. Once admitted, it is prefilled at
    once, and holds its slots and KV for --prefill-ms plus --token-ms for each output token. A miss
    costs no time, so our cache finds no reason to hold a request back.
    """

    _moved = _answers = 0

    def most_running(self) -> int:
        return 2 * self.setup.timing.peak_requests(self.trace) + 8

    def run(self, server: Server) -> Outcome:
        for index, request in enumerate(self.trace):
            if request.seconds > self.now:
                self._serve_until(server, request.seconds)
                self.now = request.seconds
            self._send(server, index, request.reusable, self.now, request.output_len)
        self._serve_until(server, math.inf)
        end = max(self.now, *(sent.first_token or 0 for sent in self.sent))
        return Outcome.of(self.sent, 0.0, end, self._moved)

    def prefilled(self, rows: Sequence[tuple[int, int]], steps: int) -> float:
        return self.now + self.setup.timing.prefill_seconds

    def transferred(self, size: int, stalls: bool) -> None:
        self._moved += size

    def plan_stop(self, number: int, steps: int, first: bool) -> None:
        timing = self.setup.timing
        start = self.now + first * timing.prefill_seconds
        heapq.heappush(self._stops, (start + steps * timing.token_seconds, number))

    def answered(self, sent: Sent) -> None:
        self._answers += 1
        self._progress(self._answers / len(self.trace))

    def _serve_until(self, server: Server, seconds: float) -> None:
        server.admit()
        while self._stops and self._stops[0][0] <= seconds:
            self.now, number = heapq.heappop(self._stops)
            server.decode(number)
            server.admit()


class ClosedLoop(Load):
    """Runs agents, each of which sends its next request after the last answer and a pause.

    Steps run one at a time, prefill first, and take the time that `Costs` gives. A load from the
    host stalls them, and so does a write that an eviction waits for. The measured window follows a
    warm-up a third as long, and ends early after WINDOW_REQUESTS requests. Under AgentX's rules it
    follows their warm-up, and runs to its end.
    """

    def __init__(self, trace: Trace, setup: Setup, progress: Callable[[float], object]) -> None:
        super().__init__(trace, setup, progress)
        assert setup.agents is not None
        self._agents = agents = setup.agents
        self._scripts = (AgentxScripts if agents.agentx else Scripts)(trace, agents, setup.timing)
        self._arrivals: list[tuple[float, int, Turn]] = []
        self._tickets = itertools.count()
        self._plan(self._scripts.start())
        self._turns: list[Turn] = []
        self._sent_to: dict[int, int] = {}
        """For each token id, the greatest depth at which it has been sent."""
        self._steps = self._moved = self._answers = self._measured = 0
        self._link_free = 0.0
        self._start, self._end = agents.warm_up_seconds, agents.warm_up_seconds + agents.seconds
        if agents.agentx:
            self._start = self._end = math.inf

    def most_running(self) -> int:
        return self._agents.count * 9 // 8 + 8  # Sub-agents run beside their agents.

    def run(self, server: Replica) -> Outcome:
        self._server = server
        looked = -math.inf
        while not self.over():
            answers = self._answers
            while self._stops and self._stops[0][0] <= self._steps:
                server.decode(heapq.heappop(self._stops)[1])
            changed = self._deliver() or answers != self._answers or not self._stops
            if changed or self.now >= looked + _LOOK_SECONDS:
                server.admit()
                looked = self.now
            self._wait(looked + _LOOK_SECONDS if server.may_admit() else math.inf)
        self.now = self._end
        self._deliver()
        return Outcome.of(self.sent, self._start, self._end, self._moved)

    def over(self) -> bool:
        return self.now >= self._end

    def prompt(self, sent: Sent) -> array:
        return tokens_of(self._scripts.runs(self._turns[sent.number]))

    def reply_token(self, sent: Sent) -> int:
        return self._turns[sent.number].token

    def conversation(self, sent: Sent) -> int | None:
        if not self._agents.agentx:
            return None
        play, cue = self._turns[sent.number].play, self.trace[sent.index].cue
        return hash((play.session, play.shift, cue.sub_agent if cue else 0))

    def prefilled(self, rows: Sequence[tuple[int, int]], steps: int) -> float:
        self.now += self.setup.costs.prefill(rows, steps)
        self._deliver()
        return self.now

    def transferred(self, size: int, stalls: bool) -> None:
        self._moved += size * (self.now >= self._start)
        self._link_free = max(self._link_free, self.now) + size * self.setup.costs.transfer_byte
        if stalls:
            self.now = self._link_free

    def plan_stop(self, number: int, steps: int, first: bool) -> None:
        heapq.heappush(self._stops, (self._steps + steps, number))

    def answered(self, sent: Sent) -> None:
        sent.finished = None if sent.refused else self.now
        sends = self._scripts.answered(self._turns[sent.number], self.now)
        self._plan(sends)
        self._answers += 1
        if not self._agents.agentx:
            self._shorten_window()
        elif self._end == math.inf and any(not turn.is_warm_up for _, turn in sends):
            self._start, self._end = self.now, self.now + self._agents.seconds
            self._start = math.nextafter(self._start, math.inf)
        self._progress(min(self.now / self._end, 1))

    def _plan(self, sends: Sends) -> None:
        for seconds, turn in sends:
            heapq.heappush(self._arrivals, (seconds, next(self._tickets), turn))

    def _shorten_window(self) -> None:
        if self._answers == WINDOW_REQUESTS // 3 and self.now < self._start:
            self._start, self._end = self.now, self.now + self._agents.seconds
        self._measured += self.now > self._start
        if self._measured == WINDOW_REQUESTS:
            self._end = min(self._end, self.now)

    def _wait(self, look: float) -> None:
        """Decode, or idle, until something can change."""
        if self._agents.agentx and self._arrivals and not self._server.requests():
            skipped = max(self._arrivals[0][0] - self.now - _LONGEST_IDLE, 0)
            self._arrivals = [(due - skipped, ticket, turn) for due, ticket, turn in self._arrivals]
        until = min(self._arrivals[0][0] if self._arrivals else math.inf, look, self._end)
        if not self._stops:
            self.now = max(self.now, until)
            return
        # Steps are counted in tokens, of which a verify yields several.
        step = self.setup.costs.decode(*self._server.decoding()) / self.setup.accepted
        steps = int(self._stops[0][0]) - self._steps
        if self.now + steps * step > until:
            steps = max(1, math.ceil((until - self.now) / step)) if step else 0
        self._steps += steps
        self.now += steps * step

    def _deliver(self) -> bool:
        before = len(self.sent)
        while self._arrivals and self._arrivals[0][0] <= min(self.now, self._end):
            seconds, _, turn = heapq.heappop(self._arrivals)
            self._turns.append(turn)
            tokens = 1 if turn.is_warm_up else self.trace[turn.position].output_len
            self._send(self._server, turn.position, self._reusable(turn), seconds, tokens)
        return len(self.sent) > before

    def _reusable(self, turn: Turn) -> int:
        """Return the tokens that `turn` shares with those sent earlier in this loop's order."""
        sent_to, shared, end = self._sent_to, 0, 0
        for token, count in self._scripts.runs(turn):
            if shared == end:
                shared = max(end, min(sent_to.get(token, 0), end + count))
            end += count
            sent_to[token] = max(sent_to.get(token, 0), end)
        sent_to[turn.token] = end + self.trace[turn.position].output_len
        return min(shared, end - 1)
