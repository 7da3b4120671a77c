"""Short chats among agents that overload the memory: closed-loop replays with and without them.

Exits with 1 if the chats' 90th percentile of time to first token is worse than on a stock setting,
or if the agents keep less than nine tenths of their gain over stock's default.
"""

import argparse
import random
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from tabulate import tabulate

from sglang_gdn_cache.cli.values import count, seconds
from sglang_gdn_cache.replay.geometry import load_geometry
from sglang_gdn_cache.replay.results import Agents, Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS, DEFAULT
from sglang_gdn_cache.replay.simulation import loads
from sglang_gdn_cache.replay.simulation.run import replay
from sglang_gdn_cache.replay.simulation.scripts import Scripts, Sends, Turn
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.trace import Request, Trace
from sglang_gdn_cache.replay.traces.weka import Client

LEAST_KEPT = 0.9
CONTEXT = 262_144
FIRST_CHAT_TOKEN = 1 << 30


def chat_trace(conversations: int = 500) -> list[Request]:
    """Chats of one to four turns. First prompts have 200 to 4,000 tokens, and pauses 5 to 20 s."""
    rng, trace, now = random.Random(0), [], 0.0
    for _ in range(conversations):
        source, history, new = -1, 0, round(200 * 20 ** rng.random())
        for _ in range(rng.randint(1, 4)):
            trace.append(Request(now, history + new, rng.randint(50, 400), source, history))
            source, history = len(trace) - 1, history + new + trace[-1].output_len
            now, new = now + rng.uniform(10, 25), rng.randint(20, 200)
    return trace


class ChatTurn(NamedTuple):
    """A chat's turn at its place in the joined trace, with token ids that no agent has."""

    position: int
    own: Turn
    is_warm_up: bool = False

    @property
    def token(self) -> int:
        return self.own.token + FIRST_CHAT_TOKEN


class WithChats:
    """The scripts of the agents, and of the chat users, whose turns follow theirs in the trace."""

    def __init__(self, coding: Trace, chats: Trace, users: int, setup: Setup) -> None:
        self._first = len(coding)
        self._coding = Scripts(coding, setup.agents, setup.timing)
        self._chats = Scripts(chats, Agents(users, max_pause=20), setup.timing)

    def start(self) -> Sends:
        return self._coding.start() + self._shifted(self._chats.start())

    def answered(self, turn: Turn, now: float) -> Sends:
        if turn.position < self._first:
            return self._coding.answered(turn, now)
        return self._shifted(self._chats.answered(turn.own, now))

    def runs(self, turn: Turn) -> list[tuple[int, int]]:
        if turn.position < self._first:
            return self._coding.runs(turn)
        runs = self._chats.runs(turn.own)
        return [(token + FIRST_CHAT_TOKEN, length) for token, length in runs]

    def _shifted(self, sends: Sends) -> Sends:
        return [(at, ChatTurn(turn.position + self._first, turn)) for at, turn in sends]


def measure(coding: Trace, name: str, users: int, args: argparse.Namespace) -> dict:
    agents, chats = Agents(args.agents, args.max_pause, args.seconds), chat_trace()
    setup = Setup(load_geometry("qwen3-next-80b"), agents=agents)
    scripts = WithChats(coding, chats, users, setup)
    setup = replace(setup, agents=replace(agents, count=args.agents + users))
    # Chats would fill a window that ends after so many requests, and so shorten it.
    with mock.patch.multiple(loads, Scripts=lambda *_: scripts, WINDOW_REQUESTS=1 << 30):
        outcome = replay([*coding, *chats], setup, args.memory * 10**9, CONTESTANTS[name])
    waits = [s.first_token - s.arrived for s in outcome.served if s.index >= len(coding)]
    tokens = sum(s.prompt_len for s in outcome.served if s.index < len(coding))
    median, p90, longest = np.percentile(waits or [np.nan], [50, 90, 100])
    return {
        "agents' tokens/s": round(tokens / outcome.seconds),
        "chat requests": len(waits),
        "median, s": median,
        "90th, s": p90,
        "longest, s": longest,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", type=Path)
    add("--agents", type=count, default=48)
    add("--chat-users", type=count, default=12)
    add("--memory", type=count, default=80, metavar="GB")
    add("--max-pause", type=seconds, default=10.0)
    add("--seconds", type=seconds, default=1800.0, help="the measured window")
    args = parser.parse_args()

    coding = read_trace(args.trace, client=Client(CONTEXT))
    alone = {name: measure(coding, name, 0, args)["agents' tokens/s"] for name in DEFAULT}
    mixed = {name: measure(coding, name, args.chat_users, args) for name in DEFAULT}
    rows = [{"": name, "without chats": alone[name], **mixed[name]} for name in DEFAULT]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    rates = {name: row["agents' tokens/s"] for name, row in mixed.items()}
    kept = (rates["gdn"] - rates["stock"]) / (alone["gdn"] - alone["stock"])
    print(f"The agents keep {kept:.0%} of their gain over stock's default.")
    quickest = min(mixed, key=lambda name: mixed[name]["90th, s"])
    return int(quickest != "gdn" or kept < LEAST_KEPT)


if __name__ == "__main__":
    sys.exit(main())
