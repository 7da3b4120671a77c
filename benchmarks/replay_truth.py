"""Check the replay: send a scaled-down trace to live CPU servers, then replay what was sent.

By default it sends 600 requests, at one token for 32, to servers with 12 MB for KV and states. That
checks the bookkeeping, not the timing. Requests go in waves, each sent at once and awaited, so that
the order of events does not depend on how fast the machine is. Exits with 1 if a replay's hit rate
is over two percentage points from its server's.
"""

import argparse
import json
import random
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from sglang_gdn_cache.cpu import budget
from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.cpu.tokenizer import FIRST_SPECIAL
from sglang_gdn_cache.harness.command import workspace
from sglang_gdn_cache.harness.server import Server
from sglang_gdn_cache.replay.geometry import load_geometry
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS, DEFAULT, Contestant
from sglang_gdn_cache.replay.simulation.run import replay
from sglang_gdn_cache.replay.traces import dumps
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.trace import Trace, prompt_runs

TOLERANCE = 0.02
CHUNK = 256
CONTEXT = 8192
WAVE = 4
# A prompt that shares more than this with an earlier one belongs to its conversation.
SYSTEM_TOKENS = 1024


def waves(trace: Trace, every: int, count: int, scale: int) -> Iterator[list[int]]:
    """The first `count` requests of one conversation in `every`."""
    conversations: list[int] = []
    wave: list[int] = []
    for index, request in enumerate(trace):
        continues = request.shared > SYSTEM_TOKENS
        conversations.append(conversations[request.source] if continues else index)
        size = (request.prompt_len + request.output_len) // scale
        if conversations[index] % every or request.prompt_len < scale or size > CONTEXT - 64:
            continue
        if len(wave) == WAVE or conversations[index] in (conversations[i] for i in wave):
            yield wave
            wave = []
        wave.append(index)
        if not (count := count - 1):
            break
    yield wave


def scaled_prompt(trace: Trace, index: int, scale: int, replies: dict[int, list[int]]) -> list[int]:
    prompt: list[int] = []
    end = 0
    for owner, count in prompt_runs(trace, index):
        end += count
        tokens = random.Random(owner).choices(range(FIRST_SPECIAL), k=end // scale)
        reply_start, reply = trace[owner].prompt_len // scale, replies.get(owner, [])
        tokens[reply_start : reply_start + len(reply)] = reply
        prompt += tokens[len(prompt) : end // scale]
    return prompt


def serve(
    model: Path, contestant: Contestant, trace: Trace, args: argparse.Namespace
) -> tuple[list[dumps.Served], int]:
    """What was sent and answered, and the tokens that the server reported as cached."""
    memory = args.memory_mb * 1e6
    if contestant.arguments.get("enable_unified_memory"):
        memory += (WAVE + 1) * 4 * CONTEXT  # SGLang takes the request table out of this budget.
    env = contestant.environment | {budget.VARIABLE: str(memory / 2**20)}
    flags = ("--chunked-prefill-size", CHUNK, "--context-length", CONTEXT)
    served, cached = [], 0
    replies: dict[int, list[int]] = {}
    with Server(
        model, *contestant.flags(), *flags, "--max-running-requests", WAVE, env=env
    ) as server:
        server.flush()
        for number, wave in enumerate(waves(trace, args.every, args.requests, args.scale)):
            prompts = [scaled_prompt(trace, index, args.scale, replies) for index in wave]
            sampling = [
                {
                    "temperature": 0,
                    "ignore_eos": True,
                    "max_new_tokens": max(1, trace[index].output_len // args.scale),
                }
                for index in wave
            ]
            body = {"input_ids": prompts, "sampling_params": sampling}
            answers = server.post("/generate", body).json()
            for order, (index, prompt, answer) in enumerate(
                zip(wave, prompts, answers, strict=True)
            ):
                reply = replies[index] = answer["output_ids"]
                cached += answer["meta_info"]["cached_tokens"]
                tokens = array("i", prompt).tobytes(), array("i", reply).tobytes()
                seconds = 100 * number + order / 1000
                served.append(dumps.Served(seconds, len(prompt), len(reply), False, "", *tokens))
    return served, cached


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=DEFAULT)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--every", type=int, default=15, help="keep one conversation in this many")
    parser.add_argument("--scale", type=int, default=32, help="trace tokens for each token sent")
    parser.add_argument("--memory-mb", type=float, default=12)
    args = parser.parse_args()
    trace = read_trace(args.trace)
    rows, worst = [], 0.0
    with workspace() as folder:
        model = build_model(folder)
        setup = Setup(load_geometry(str(model)), chunk_tokens=CHUNK)
        for name in args.contestants:
            served, live = serve(model, CONTESTANTS[name], trace, args)
            sent = dumps.link(served)
            replayed = replay(sent, setup, int(args.memory_mb * 1e6), CONTESTANTS[name]).total
            total = sum(request.prompt_len for request in sent)
            ceiling = sum(request.reusable for request in sent)
            rates = {"live": live / total, "replay": replayed / total, "ceiling": ceiling / total}
            rows.append({"contestant": name, "requests": len(sent), **rates})
            worst = max(worst, abs(live - replayed) / total)
    print(json.dumps(rows, indent=2) if args.json else tabulate(rows, "keys", "github", ".1%"))
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
