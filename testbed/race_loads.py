"""The loads of benchmarks/race.py: chats as token ids, in the generated tokenizer's ChatML."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS
from sglang_gdn_cache.harness.client import cached, finish, random_tokens, stream
from sglang_gdn_cache.harness.server import Server, ServerError

Span = tuple[int, int]
"""The least and the most of a length in tokens."""

_START, _END = SPECIAL_IDS["<|im_start|>"], SPECIAL_IDS["<|im_end|>"]
_THINK = [SPECIAL_IDS["<think>"], *b"\n"]
_ANSWER_AFTER_REASONING = 30, 30


@dataclass(frozen=True)
class Load:
    """Each of `clients` holds `chats` conversations, one after another, of `turns` turns each."""

    target: float | None
    """The most that our mean time to first token should be, over that of stock's best."""
    document: Span
    """The first message of the user."""
    reply: Span
    system: int = 0
    shares_system: bool = False
    clients: int = 1
    chats: int = 1
    turns: int = 1
    question: Span = (20, 300)
    drops_reasoning: bool = False
    times_first_turn: bool = True
    most_delay: float = 0
    """Seconds before a client's first request."""
    most_pause: float = 0
    """Seconds after each reply."""


def _alone(tokens: int, **more: object) -> Load:
    return Load(1.02, (tokens // 2, tokens // 2), (4, 4), tokens // 2, chats=6, **more)


_HIT = {"turns": 3, "times_first_turn": False}
_CHATS = {"system": 1500, "shares_system": True, "clients": 16, "turns": 4, "most_delay": 0.5}
_AGENTS = {"system": 2000, "clients": 24, "turns": 8, "question": (100, 500), "most_pause": 1}
LOADS = {
    "cold-short": _alone(300),
    "cold-long": _alone(4000),
    "hit-short": _alone(300, question=(100, 100), **_HIT),
    "hit-long": _alone(4000, question=(100, 1000), **_HIT),
    "never": Load(1.02, (500, 1500), (20, 50), clients=16, chats=4),
    "append": Load(1.0, (500, 4000), (30, 70), **_CHATS),
    "dropped": Load(0.8, (500, 4000), (30, 70), drops_reasoning=True, **_CHATS),
    "agents": Load(None, (14000, 30000), (30, 90), **_AGENTS),
}


@dataclass(frozen=True)
class Answer:
    first_token: float
    """Seconds, as `whole` is."""
    whole: float
    prompt_tokens: int
    cached_tokens: int


Ask = Callable[[list[int], int], tuple[list[int], Answer]]
"""Takes a prompt and the length of its reply, and returns that reply with its times."""


def timed(server: Server, prompt: list[int], length: int) -> tuple[list[int], Answer]:
    sent = time.perf_counter()
    growing = stream(server, prompt, length, logprobs=False, sampling={"ignore_eos": True})
    seen = [(time.perf_counter() - sent, reply) for reply in growing]
    if not seen or finish(seen[-1][1]) != "length":
        raise ServerError(f"A reply was cut short: {seen[-1:]}")
    (first, _), (whole, reply) = seen[0], seen[-1]
    return reply["output_ids"], Answer(first, whole, len(prompt), cached(reply))


def play(load: Load, ask: Ask, seed: int, shrink: int = 1) -> tuple[list[Answer], float]:
    """Return the timed answers and their total seconds. `shrink` divides lengths and delays.

    The same seed gives every server the same messages and the same lengths of reply.
    """

    def length(rng: random.Random, span: Span) -> int:
        return -(-rng.randint(*span) // shrink)

    def message(role: str, rng: random.Random, span: Span) -> list[int]:
        return [*_header(role), *random_tokens(rng, length(rng, span)), _END, *b"\n"]

    def chat(rng: random.Random) -> list[Answer]:
        author = random.Random(seed) if load.shares_system else rng
        history = message("system", author, (load.system, load.system)) if load.system else []
        answers = []
        for turn in range(load.turns):
            history += message("user", rng, load.question if turn else load.document)
            prompt = history + _header("assistant") + _THINK
            reply, answer = ask(prompt, length(rng, load.reply))
            answers.append(answer)
            if load.drops_reasoning:
                history += message("assistant", rng, _ANSWER_AFTER_REASONING)
            else:
                history = [*prompt, *reply, _END, *b"\n"]
            time.sleep(rng.uniform(0, load.most_pause) / shrink)
        return answers if load.times_first_turn else answers[1:]

    def client(number: int) -> list[Answer]:
        rng = random.Random(f"{seed} {number}")
        time.sleep(rng.uniform(0, load.most_delay) / shrink)
        return [answer for _ in range(load.chats) for answer in chat(rng)]

    began = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        answers = [answer for each in pool.map(client, range(load.clients)) for answer in each]
    elapsed = time.perf_counter() - began
    return answers, sum(each.whole for each in answers) if load.clients == 1 else elapsed


def _header(role: str) -> list[int]:
    return [_START, *role.encode(), *b"\n"]
