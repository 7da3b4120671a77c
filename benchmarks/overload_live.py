"""Agents that outgrow the memory, scaled down, on live servers and in the fitted replay.

Exits with 1 if an answer is wrong.
"""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from tabulate import tabulate

from sglang_gdn_cache.cli.values import count, seconds
from sglang_gdn_cache.cpu import budget
from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.engine.launch.settings import Settings, variable_of
from sglang_gdn_cache.harness.client import Client, cached, random_tokens
from sglang_gdn_cache.harness.command import workspace
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server
from sglang_gdn_cache.replay.fit import Probe, fit
from sglang_gdn_cache.replay.geometry import load_geometry
from sglang_gdn_cache.replay.results import Agents, Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS, DEFAULT
from sglang_gdn_cache.replay.search.searches import contexts_in
from sglang_gdn_cache.replay.simulation.run import replay
from sglang_gdn_cache.replay.simulation.scripts import Scripts, Turn
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import Request, Trace

CHUNK = 512
CONTEXT = 4096
# As with 48 agents on 80 GB at Qwen3-Next's sizes.
SHARE_THAT_FITS = 0.74


def scaled(trace: Trace, tokens: int, times: float) -> list[Request]:
    """Shrink a trace's lengths by the factor `tokens`, and its times by the factor `times`.

    A prompt that contained an earlier one, or its reply, still contains exactly that.
    """
    small: list[Request] = []
    for request in trace:
        shared = 0
        if request.shared:
            source, shrunk = trace[request.source], small[request.source]
            shared = min(request.shared // tokens, shrunk.prompt_len)
            if request.shared >= source.prompt_len:
                has_reply = request.shared > source.prompt_len
                shared = shrunk.prompt_len + shrunk.output_len * has_reply
        length = max(shared + 1, request.prompt_len // tokens)
        output = max(2, request.output_len // tokens)
        small.append(Request(request.seconds / times, length, output, request.source, shared))
    return small


class Clock:
    """A clock that stops while the server's scheduler waits for a core."""

    def __init__(self, server: Server) -> None:
        workers = psutil.Process(server.process.pid).children(recursive=True)
        scheduler = next(each for each in workers if "scheduler" in " ".join(each.cmdline()))
        self._stats = Path(f"/proc/{scheduler.pid}/schedstat")

    def __call__(self) -> float:
        waited = int(self._stats.read_text().split()[1]) if self._stats.exists() else 0
        return time.monotonic() - waited / 1e9

    def sleep(self, seconds: float) -> None:
        end = self() + seconds
        while (left := end - self()) > 0:
            time.sleep(left)


class Judge(Reference):
    """A reference that reuses one forward for every turn that it contains. Judge longest first."""

    _tokens: tuple[int, ...] = ()

    def logprobs(self, prompt, output, images=()):
        tokens = (*prompt, *output)
        if self._tokens[: len(tokens)] != tokens:
            self._tokens, self._all = tokens, super().logprobs(tokens[:1], tokens[1:])
        return self._all[len(prompt) - 1 : len(tokens) - 1]


def drive(client: Client, clock: Clock, trace: Trace, setup: Setup) -> list[dict]:
    """Run the agents on a live server, and return the replies that came within the window."""
    agents, scripts = setup.agents, Scripts(trace, setup.agents, setup.timing)
    texts: dict[int, list[int]] = {}
    start = clock() + agents.warm_up_seconds
    end, replies = start + agents.seconds, []

    def text(token: int) -> list[int]:
        request = trace[token % len(trace)]
        length = request.prompt_len - request.shared + request.output_len
        return texts.get(token) or random_tokens(random.Random(token), length)

    def send(turn: Turn) -> None:
        prompt = [each for token, size in scripts.runs(turn) for each in text(token)[:size]]
        output, sent = trace[turn.position].output_len, clock()
        reply = client.ask(prompt, output, sampling={"ignore_eos": True})
        texts[turn.token] = text(turn.token)[:-output] + reply["output_ids"]
        if start <= (now := clock()) <= end:
            replies.append(reply | {"seconds": now - sent})

    def agent(number: int) -> None:
        clock.sleep(scripts.starts[number])
        while clock() < end:
            send(turn := next(scripts.turns[number]))
            clock.sleep(turn.pause)

    with ThreadPoolExecutor(agents.count) as pool:
        list(pool.map(agent, range(agents.count)))
    return replies


def measure(model: Path, name: str, trace: Trace, args: argparse.Namespace) -> dict:
    contestant, geometry = CONTESTANTS[name], load_geometry(str(model))
    timing = Timing(*(each / args.time_scale for each in (0.2, 0.015 * args.scale)))
    agents = Agents(args.agents, 10 / args.time_scale, args.seconds)
    memory = round(SHARE_THAT_FITS * args.agents / contexts_in(trace, Setup(geometry), 1))
    pool = memory
    if contestant.arguments.get("enable_unified_memory"):
        pool += (args.agents + 1) * 4 * CONTEXT  # SGLang takes the request table out of it.
    bound = {variable_of("max_hold_seconds"): str(Settings().max_hold_seconds // args.time_scale)}
    contestant = replace(contestant, environment=contestant.environment | bound)
    env = contestant.environment | {budget.VARIABLE: str(pool / 2**20)}
    flags = ["--chunked-prefill-size", CHUNK, "--context-length", CONTEXT]
    flags += ["--max-running-requests", args.agents]
    with Server(model, *contestant.flags(), *flags, env=env) as server:
        clock = Clock(server)
        costs = fit(Probe(server.url, clock=clock), CONTEXT // 2, 4, CHUNK)
        server.flush()
        setup = Setup(geometry, timing, CHUNK, agents=agents, costs=costs)
        replies = drive(client := Client(server), clock, trace, setup)
    predicted = replay(trace, setup, memory, contestant)
    tokens = sum(reply["meta_info"]["prompt_tokens"] for reply in replies)
    prefilled = tokens - sum(map(cached, replies))
    client.answers.sort(key=lambda answer: answer[0] + answer[1]["output_ids"], reverse=True)
    return {
        "contestant": name,
        "turns": len(replies),
        "turns_per_second": len(replies) / args.seconds,
        "prefilled": prefilled,
        "prefilled_per_turn": prefilled / len(replies),
        "longest_turn": max(reply["seconds"] for reply in replies),
        "tokens_per_second": tokens / args.seconds,
        "predicted": predicted.throughput,
        "hit_rate": 1 - prefilled / tokens,
        "predicted_hit_rate": predicted.total / (predicted.throughput * predicted.seconds),
        "answers": len(client.answers),
        "worst_error": client.worst_error(Judge(model)),
        "costs": costs.to_json(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", type=Path)
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--contestants", nargs="+", choices=CONTESTANTS, default=DEFAULT)
    add("--agents", type=count, default=24)
    add("--scale", type=count, default=64, help="trace tokens for each token sent")
    add("--time-scale", type=count, default=5, help="trace seconds for each second")
    add("--seconds", type=seconds, default=90.0, help="the measured window")
    args = parser.parse_args()
    trace = scaled(read_trace(args.trace), args.scale, args.time_scale)
    if max(request.prompt_len + request.output_len for request in trace) >= CONTEXT - 8:
        parser.error(f"raise --scale, so that every request is within {CONTEXT} tokens")
    torch.set_num_threads(1)
    with workspace() as folder:
        model = build_model(folder)
        rows = [measure(model, name, trace, args) for name in args.contestants]
    plain = [{key: value for key, value in row.items() if key != "costs"} for row in rows]
    print(json.dumps(rows, indent=2) if args.json else tabulate(plain, "keys", "github", ".4g"))
    return int(max(row["worst_error"] for row in rows) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
