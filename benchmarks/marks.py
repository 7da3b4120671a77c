"""The CPU time that marks cost the HTTP process, on /v1/messages.

python benchmarks/marks.py
"""

import argparse
import itertools
import random
import tempfile
from string import ascii_lowercase

import psutil
from tabulate import tabulate

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.server import Server

MARK = {"cache_control": {"type": "ephemeral"}}
SHAPES = {
    "four early in a chat": (40, 1, (0, 1, 2, 3)),
    "four spread over a chat": (40, 1, (7, 15, 23, 31)),
    "the last two of a chat": (40, 1, (38, 39)),
    "four documents": (1, 4, (0, 1, 2, 3)),
}
"""The number of messages, the blocks in each, and which of all those blocks are marked."""

_serial = itertools.count()


def request(characters: int, messages: int, blocks: int, marked: tuple, is_new: bool) -> dict:
    rng, count = random.Random(0), messages * blocks
    words = ("".join(rng.choices(ascii_lowercase, k=7)) for _ in itertools.count())
    parts = [
        {"type": "text", "text": " ".join(itertools.islice(words, characters // count // 8))}
        | (MARK if i in marked else {})
        for i in range(count)
    ]
    if is_new:  # SGLang ignores this field, so the prompt still hits, but its marks are new.
        parts[0]["serial"] = next(_serial)
    chat = [
        {"role": ("user", "assistant")[i % 2], "content": parts[i * blocks : (i + 1) * blocks]}
        for i in range(messages)
    ]
    if messages % 2 == 0:
        chat.append({"role": "user", "content": []})
    chat[-1]["content"].append({"type": "text", "text": f"Question {next(_serial)}?"})
    return {"model": "default", "max_tokens": 1, "messages": chat}


def measure(server: Server, process: psutil.Process, characters: int, repeats: int) -> str:
    def cost(*shape: object) -> float:
        warm_up, *bodies = (request(characters, *shape) for _ in range(repeats + 1))
        server.post("/v1/messages", warm_up)
        before = sum(process.cpu_times()[:2])
        for body in bodies:
            server.post("/v1/messages", body)
        return (sum(process.cpu_times()[:2]) - before) / repeats * 1000

    rows = [
        (name, cost(*size, (), False), cost(*size, marked, True), cost(*size, marked, False))
        for name, (*size, marked) in SHAPES.items()
    ]
    headers = "Marks", "Unmarked, ms", "First seen, ms", "Seen before, ms"
    return tabulate(rows, headers, tablefmt="github", floatfmt=".0f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=16_000, help="One token each.")
    parser.add_argument("--repeats", type=int, default=40)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(build_model(folder), "--enable-gdn-cache") as server,
    ):
        print(measure(server, psutil.Process(server.process.pid), args.characters, args.repeats))


if __name__ == "__main__":
    main()
