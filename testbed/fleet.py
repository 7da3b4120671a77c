"""Chats over two replicas or ranks, against one replica with their joint memory."""

import contextlib
import os
import random
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from urllib.parse import urlsplit

import requests

from sglang_gdn_cache.harness.server import Server, ServerError, _free_port

KV_TOKENS, SLOTS = 10_000, 48
"""Of one replica or rank. It holds two thirds of the chats."""
_SYSTEM, _DOCUMENT, _QUESTION, _REPLY = 300, 500, 100, 4


class Router(Server):
    """SGLang's router, `smg`, in front of running servers."""

    def __init__(self, workers: list[Server], *flags: object) -> None:
        super().__init__(workers[0].model)
        folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        if (program := shutil.which("smg", path=folders)) is None:
            raise ServerError("SGLang's router is not installed. Run `pip install smg`.")
        self._workers = len(workers)
        self._command = [program, "launch", "--worker-urls", *(each.url for each in workers)]
        self._command += ["--host", "127.0.0.1", "--port", str(urlsplit(self.url).port)]
        self._command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(_free_port())]
        self._command += ["--disable-tokenizer-autoload", *map(str, flags)]

    def is_ready(self) -> bool:
        workers = requests.get(f"{self.url}/workers", timeout=30).json()["workers"]
        return sum(each["is_healthy"] for each in workers) == self._workers


def replica(model: Path, *flags: object, size: int = 1) -> Server:
    memory = "--max-total-tokens", size * KV_TOKENS, "--max-mamba-cache-size", size * SLOTS
    return Server(model, "--enable-gdn-cache", *memory, *flags)


@contextlib.contextmanager
def two_replicas(model: Path) -> Iterator[list[Server]]:
    with replica(model) as first, replica(model) as second:
        yield [first, second]


@dataclass(frozen=True)
class Hits:
    """Shares of the prompt tokens."""

    all_turns: float
    later_turns: float


def chat(server: Server, chats: int = 16, turns: int = 5, clients: int = 4) -> Hits:
    """Chats under one system prompt, each about its own document, take turns in a random order."""
    rng = random.Random(0)

    def message(role: str, size: int) -> dict[str, str]:
        return {"role": role, "content": "".join(rng.choices(ascii_lowercase, k=size))}

    def ask(messages: list[dict[str, str]]) -> tuple[int, int]:
        body = {"model": str(server.model), "messages": messages, "max_tokens": _REPLY}
        reply = server.post("/v1/chat/completions", body | {"temperature": 0}).json()
        text = reply["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": text})
        details = reply["usage"].get("prompt_tokens_details") or {}
        return details.get("cached_tokens", 0), reply["usage"]["prompt_tokens"]

    system = message("system", _SYSTEM)
    histories, counts = [[system] for _ in range(chats)], []
    with ThreadPoolExecutor(clients) as pool:
        for turn in range(turns):
            for messages in histories:
                messages.append(message("user", _QUESTION if turn else _DOCUMENT))
            counts += pool.map(ask, rng.sample(histories, chats))
    return Hits(_share(counts), _share(counts[chats:]))


def _share(counts: list[tuple[int, int]]) -> float:
    return sum(cached for cached, _ in counts) / sum(prompt for _, prompt in counts)
