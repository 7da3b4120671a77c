"""Loads for a scheduler whose forward does nothing. Each round returns the cost of each phase."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from testbed.modelless import HOST_TIER, VOCAB_SIZE, generate_request, scheduler_with
from testbed.turns import CONTESTANTS, STOCK_SLOTS_PER_REQUEST, result_of

OVERALL = "all of these"
TURN_TOKENS = 250


class Cost(NamedTuple):
    """In seconds of the thread's CPU time, or in calls of Python and C functions."""

    total: float
    steps: int
    longest_step: float


@dataclass(frozen=True)
class Setting:
    page: int = 1
    host_tier: bool = False
    in_calls: bool = False


class Load:
    """A subclass gives SGLang's sizes, fills the cache, and plays the rounds."""

    def sizes(self) -> dict[str, int]:
        raise NotImplementedError

    def fill(self) -> None:
        pass

    def round(self) -> dict[str, Cost]:
        raise NotImplementedError

    @contextmanager
    def loaded(self, setting: Setting, who: str) -> Iterator["Load"]:
        flags = CONTESTANTS[who] | self.sizes() | {"page_size": setting.page}
        flags |= HOST_TIER if setting.host_tier else {"counted_kv": True}
        with scheduler_with(_no_forward, **flags) as self.scheduler:
            self._in_calls, self._rng, self._ids = (
                setting.in_calls,
                np.random.default_rng(0),
                count(),
            )
            self._clock: Callable[[], float] = time.thread_time
            self._stamps: list[float] = []
            gc.collect()
            self.fill()
            yield self

    def text(self, length: int) -> list[int]:
        return self._rng.integers(2, VOCAB_SIZE, length).tolist()

    def request(self, prompt: list[int], new_tokens: int = 1) -> Any:
        sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
        return generate_request(str(next(self._ids)), prompt, sampling)

    def run_while(self, goes_on: Callable[[], object]) -> None:
        def stamped() -> bool:
            self._stamps.append(self._clock())
            return bool(goes_on())

        self._stamps.clear()
        self.scheduler.run_while(stamped)

    def serve(self, *requests: Any, apart: int = 0) -> None:
        """Run until `requests` have ended. They arrive at once, or this many steps `apart`."""
        scheduler, table = self.scheduler, self.scheduler.req_to_token_pool
        free_rows, waiting, steps = table.available_size(), list(reversed(requests)), count()

        def goes_on() -> object:
            if not apart or next(steps) % apart == 0:
                scheduler.inbox += [waiting.pop() for _ in waiting[: 1 if apart else None]]
            queued = waiting or scheduler.inbox or scheduler.waiting_queue
            return queued or table.available_size() < free_rows

        self.run_while(goes_on)

    def cost(self, run: Callable[..., None], *args: Any, **options: Any) -> Cost:
        """Of one call of `serve` or `run_while`."""
        steps, calls = self.scheduler.forward_ct, 0

        def profile(frame: object, event: str, argument: object) -> None:
            nonlocal calls
            calls += event.endswith("call")

        if self._in_calls:
            self._clock = lambda: calls
            sys.setprofile(profile)
        run(*args, **options)
        if self._in_calls:
            sys.setprofile(None)
        each = [end - start for start, end in pairwise(self._stamps)]
        return Cost(sum(each), self.scheduler.forward_ct - steps, max(each))


def _no_forward(batch: Any, **_: Any) -> Any:
    return result_of(torch.ones(len(batch.reqs), dtype=torch.int64))


def joined(*costs: Cost) -> Cost:
    totals, steps, longest = zip(*costs, strict=True)
    return Cost(sum(totals), sum(steps), max(longest))


def _sizes(rows: int, slots: int, tokens: int, context: int) -> dict[str, int]:
    return {
        "max_running_requests": rows,
        "max_mamba_cache_size": slots,
        "max_total_tokens": tokens,
        "context_length": context,
    }


@dataclass
class Phases(Load):
    """All rows but one decode over a long document. The last row serves one request at a time."""

    batch: int
    checkpoints: int
    prompt: int
    rounds: int
    DECODES, SHORT = 64, 500
    # Longer than what a fork shares, so that any filler might lie below it.
    FILLER = 320

    @property
    def _reply(self) -> int:
        return (self.rounds + 2) * (self.DECODES + 32)

    def sizes(self) -> dict[str, int]:
        slots = self.checkpoints + STOCK_SLOTS_PER_REQUEST * self.batch
        longest = self.prompt + self._reply
        tokens = (self.batch + self.rounds) * longest + 2 * self.FILLER * slots
        return _sizes(self.batch, slots, tokens, longest + 2 * self.SHORT)

    def fill(self) -> None:
        scheduler = self.scheduler
        slots = scheduler.token_to_kv_pool_allocator.state_slots.size
        self.serve(*(self.request(self.text(self.FILLER)) for _ in range(slots)))
        self.serve(self.request(document := self.text(self.prompt)))
        for _ in range(self.batch - 1):
            scheduler.inbox.append(self.request(document + self.text(16), self._reply))
        self.run_while(lambda: len(scheduler.running_reqs) < self.batch - 1)

    def round(self) -> dict[str, Cost]:
        prompt, opening = self.text(self.prompt), self.text(self.SHORT // 2)
        prompts = {
            "long prompt, miss": prompt,
            "long prompt, hit": prompt + self.text(self.SHORT),
            "short prompt, miss": opening + self.text(self.SHORT // 2),
            "short prompt, fork": opening + self.text(self.SHORT // 2),
        }
        last = self.scheduler.forward_ct + self.DECODES
        costs = {"decode": self.cost(self.run_while, lambda: self.scheduler.forward_ct < last)}
        costs |= {name: self.cost(self.serve, self.request(each)) for name, each in prompts.items()}
        if costs["long prompt, hit"].steps > 3:
            raise RuntimeError("The follow-up prompt missed, so its cost is not that of a hit.")
        if len(self.scheduler.running_reqs) != self.batch - 1:
            raise RuntimeError("The background requests did not all keep running.")
        return costs | {OVERALL: joined(*costs.values())}


@dataclass
class Traffic(Load):
    """Requests of about 1,000 new tokens or of one turn, 16 at a time, on a full pool."""

    returns: bool
    CHATS, TURNS, REPLY, SLOTS = 32, 4, 64, 400

    def sizes(self) -> dict[str, int]:
        return _sizes(32, self.SLOTS, 1000 * self.SLOTS, 4096)

    def fill(self) -> None:
        self._system = self.text(500) if self.returns else []
        for _ in range(8):
            self.round()

    def round(self) -> dict[str, Cost]:
        costs, prompts = [], []
        for turn in range(self.TURNS):
            if turn and self.returns:
                prompts = [each + [1] * self.REPLY + self.text(TURN_TOKENS) for each in prompts]
            else:
                lengths = self._rng.integers(500, 1500, self.CHATS)
                prompts = [self._system + self.text(length) for length in lengths]
            requests = [self.request(each, self.REPLY) for each in prompts]
            costs.append(self.cost(self.serve, *requests, apart=self.REPLY // 16))
        return {"chats that hit" if self.returns else "prompts that never hit": joined(*costs)}


class Conversations(Load):
    def chat(self, prompts: list[list[int]], turns: int) -> Cost:
        """Take each of `prompts` on by so many turns, side by side."""
        costs = []
        for _ in range(turns):
            for prompt in prompts:
                prompt += [1, 1, *self.text(TURN_TOKENS - 2)]
            costs.append(self.cost(self.serve, *(self.request(each, 2) for each in prompts)))
        return joined(*costs)


@dataclass
class LongChats(Conversations):
    """Their inner checkpoints outgrow the pool, so each turn drops some from a deep path."""

    turns: int = 700
    slots: int = 4096
    CHATS = 4

    def sizes(self) -> dict[str, int]:
        context = (self.turns + 4) * TURN_TOKENS
        return _sizes(self.CHATS, self.slots, (self.CHATS + 1) * context, context)

    def round(self) -> dict[str, Cost]:
        self.scheduler.flush_cache(empty_cache=False)
        cost = self.chat([[] for _ in range(self.CHATS)], self.turns)
        return {f"{self.CHATS} chats of {self.turns:,} turns on {self.slots:,} slots": cost}


@dataclass
class Displaced(Conversations):
    """A prompt as long as the KV pool needs all the room of a chat."""

    turns: int = 1000
    slots: int = 4096

    def sizes(self) -> dict[str, int]:
        tokens = (self.turns + 4) * TURN_TOKENS
        return _sizes(4, self.slots, tokens, tokens)

    def round(self) -> dict[str, Cost]:
        self.scheduler.flush_cache(empty_cache=False)
        self.chat([[]], self.turns)
        cost = self.cost(self.serve, self.request(self.text(self.turns * TURN_TOKENS)))
        return {f"a prompt displaces a chat of {self.turns:,} turns on {self.slots:,} slots": cost}


@dataclass
class Siblings(Load):
    """Two prompts share 40 tokens past a system prompt from which many chats hang."""

    chats: int = 10_000
    SYSTEM, OWN, AT_ONCE = 512, 130, 100

    def sizes(self) -> dict[str, int]:
        slots = 2 * self.chats + 1000
        return _sizes(self.AT_ONCE, slots, 2 * self.OWN * slots, 1024)

    def fill(self) -> None:
        self._system = self.text(self.SYSTEM)
        for at_once in 1, 1, *[self.AT_ONCE] * (self.chats // self.AT_ONCE):
            self.serve(*(self.request(self._system + self.text(self.OWN)) for _ in range(at_once)))

    def round(self) -> dict[str, Cost]:
        shared = self._system + self.text(40)
        pair = [self.cost(self.serve, self.request(shared + self.text(self.OWN))) for _ in range(2)]
        return {f"a fork among {self.chats:,} chats": joined(*pair)}
