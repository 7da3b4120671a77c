"""A client that keeps its replies, so that they can be checked against the reference."""

import json
import random
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from sglang_gdn_cache.cpu.tokenizer import FIRST_SPECIAL
from sglang_gdn_cache.harness.reference import Reference
from sglang_gdn_cache.harness.server import Server, ServerError

Reply = dict[str, Any]

_SILENCE_SECONDS = 300


def random_tokens(rng: random.Random, count: int) -> list[int]:
    """Tokens of the small model, with no chat markers among them."""
    return rng.choices(range(FIRST_SPECIAL), k=count)


def cached(reply: Reply) -> int:
    return int(reply["meta_info"]["cached_tokens"])


def finish(reply: Reply) -> str | None:
    """Why a reply ended: "length", "stop" or "abort". None while it still streams."""
    return (reply["meta_info"]["finish_reason"] or {}).get("type")


def error(reference: Reference, prompt: Sequence[int], reply: Reply) -> float:
    """Return a greedy reply's error in nats: by its logprobs if it has any, else by its tokens."""
    if reply["meta_info"].get("output_token_logprobs"):
        return reference.difference(prompt, reply)
    return reference.greedy_gap(prompt, reply)


def stream(
    server: Server,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    logprobs: bool = True,
    sampling: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Generator[Reply, None, None]:
    """Yield a greedy reply as it grows. Closing the generator hangs up on the server."""
    body = {
        "input_ids": list(prompt),
        "sampling_params": {"temperature": 0, "max_new_tokens": max_new_tokens, **(sampling or {})},
        "stream": True,
        "return_logprob": logprobs,
        "top_logprobs_num": 5 if logprobs else 0,
        **fields,
    }
    url = f"{server.url}/generate"
    with requests.post(url, json=body, stream=True, timeout=_SILENCE_SECONDS) as response:
        response.raise_for_status()
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                reply = json.loads(line.removeprefix(b"data: "))
                if "meta_info" not in reply:
                    raise ServerError(f"A stream ended in {reply}. See {server.log}.")
                yield reply


class Client:
    """Sends seeded prompts to one server, and remembers every reply."""

    def __init__(self, server: Server, seed: int | str = 0) -> None:
        self.server = server
        self.answers: list[tuple[list[int], Reply]] = []
        self._rng = random.Random(seed)

    def tokens(self, count: int) -> list[int]:
        return random_tokens(self._rng, count)

    def ask(self, prompt: list[int], max_new_tokens: int = 1, **options: Any) -> Reply:
        reply = self.server.generate(prompt, max_new_tokens, **options)
        self.answers.append((prompt, reply))
        return reply

    def ask_together(self, prompts: list[list[int]], max_new_tokens: int = 1) -> list[Reply]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.ask(prompt, max_new_tokens), prompts))

    def stream(
        self, prompt: list[int], max_new_tokens: int, **options: Any
    ) -> Generator[Reply, None, None]:
        for reply in stream(self.server, prompt, max_new_tokens, **options):
            if finish(reply) in ("length", "stop"):
                self.answers.append((prompt, reply))
            yield reply

    def worst_error(self, reference: Reference) -> float:
        return max(error(reference, prompt, reply) for prompt, reply in self.answers)
