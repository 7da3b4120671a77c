"""Eleven situations in which a prefix cache should hit, and users report that it does not.

Each plays its requests and returns the cached tokens of those that should hit. `size` is the
length of the common text: the usual one is 1000, and other lengths follow from it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS
from sglang_gdn_cache.harness.client import Client, cached, finish
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server

SIZE = 1000
CHUNK = 2048
_GRID = 64
# What a template rewrites at the end of a prompt, when it drops the reasoning.
_REWRITTEN = 4
# A cache cannot know that number, so it may keep this far from a prompt's end.
_TAIL = 16


@dataclass(frozen=True)
class Hit:
    cached: int
    at_least: int


@dataclass(frozen=True)
class Setting:
    size: int = SIZE
    page: int = 1
    chunk: int = CHUNK


Scenario = Callable[[Client, Setting], list[Hit]]


def _floor(depth: int, step: int = _GRID) -> int:
    return depth // step * step


def _hit(client: Client, prompt: list[int], shared: int, step: int = _GRID) -> Hit:
    return Hit(cached(client.ask(prompt)), _floor(shared, step))


def _next_turn(client: Client, prompt: list[int]) -> list[int]:
    return prompt[:-_REWRITTEN] + client.tokens(200 + _REWRITTEN)


def _message(role: str, content: list[int]) -> list[int]:
    start, end = SPECIAL_IDS["<|im_start|>"], SPECIAL_IDS["<|im_end|>"]
    return [start, *f"{role}\n".encode(), *content, end, ord("\n")]


def appending_chat(client: Client, setting: Setting) -> list[Hit]:
    prompt = client.tokens(setting.size)
    history = prompt + client.ask(prompt, 300)["output_ids"]
    # No forward has read the reply's last token.
    return [_hit(client, history + client.tokens(200), len(history) - 1, setting.page)]


def dropped_reasoning(client: Client, setting: Setting) -> list[Hit]:
    prompt = client.tokens(setting.size)
    client.ask(prompt, 300)
    hits = []
    for reply in 300, 1:
        shared, prompt = len(prompt) - _TAIL, _next_turn(client, prompt)
        hits.append(Hit(cached(client.ask(prompt, reply)), _floor(shared)))
    return hits


def rewritten_boundary(client: Client, setting: Setting) -> list[Hit]:
    prompt = client.tokens(_floor(setting.size) + _GRID + 2)
    client.ask(prompt, 8)
    return [_hit(client, _next_turn(client, prompt), len(prompt) - _REWRITTEN)]


def aligned_repeat(client: Client, setting: Setting) -> list[Hit]:
    prompt = client.tokens(_floor(setting.size) + _GRID)
    client.ask(prompt)
    return [_hit(client, prompt, len(prompt) - 1)]


def regenerate(client: Client, setting: Setting) -> list[Hit]:
    prompt = client.tokens(setting.size)
    client.ask(prompt, 300)
    return [_hit(client, prompt, len(prompt) - _TAIL)]


def second_user(client: Client, setting: Setting) -> list[Hit]:
    system = _message("system", client.tokens(setting.size))
    first, second = (system + _message("user", client.tokens(200)) for _ in range(2))
    client.ask(first)
    return [_hit(client, second, setting.size)]


def lasting_system_prompt(client: Client, setting: Setting) -> list[Hit]:
    system = client.tokens(setting.size)
    *users, fourth = (system + client.tokens(200) for _ in range(4))
    replies = [client.ask(user) for user in users]
    client.ask(users[1] + replies[1]["output_ids"] + client.tokens(300))
    return [_hit(client, fourth, len(system))]


def decoding_sibling(client: Client, setting: Setting) -> list[Hit]:
    shared = client.tokens(2 * setting.size)
    first = client.stream(shared + client.tokens(10), 1500, sampling={"stream_interval": 500})
    if finish(next(first)):
        raise RuntimeError("The first request ended before its sibling was sent.")
    hit = _hit(client, shared + client.tokens(10), len(shared))
    list(first)
    return [hit]


def fan_out(client: Client, setting: Setting) -> list[Hit]:
    shared = client.tokens(2 * setting.size)
    replies = client.ask_together([shared + client.tokens(100) for _ in range(8)])
    # Two of the eight may compute the prefix.
    return [Hit(sum(map(cached, replies)), 6 * _floor(len(shared)))]


def long_prompt_fork(client: Client, setting: Setting) -> list[Hit]:
    prompt, shared = client.tokens(8 * setting.size + 200), 5 * setting.size
    client.ask(prompt)
    return [_hit(client, prompt[:shared] + client.tokens(200), shared, setting.chunk)]


def edited_turn(client: Client, setting: Setting) -> list[Hit]:
    history, shared = client.tokens(setting.size + 900), setting.size + 300
    for length in range(setting.size, len(history) + 1, 300):
        client.ask(history[:length], 4)
    return [_hit(client, history[:shared] + client.tokens(300), shared - _TAIL)]


SCENARIOS: dict[str, Scenario] = {
    "Chat that only appends": appending_chat,
    "Template drops reasoning": dropped_reasoning,
    "Rewritten tail crosses a boundary": rewritten_boundary,
    "Aligned prompt, repeated": aligned_repeat,
    "Regenerate": regenerate,
    "Second user of a system prompt": second_user,
    "System prompt outlives a chat": lasting_system_prompt,
    "Sibling of a request still decoding": decoding_sibling,
    "Fan-out": fan_out,
    "Fork in a long prompt": long_prompt_fork,
    "Earlier turn edited": edited_turn,
}


@dataclass(frozen=True)
class Outcome:
    hits: list[Hit]
    worst_error: float

    @property
    def met(self) -> bool:
        deep_enough = all(hit.cached >= hit.at_least for hit in self.hits)
        return deep_enough and self.worst_error <= TOLERANCE


def play(
    name: str, scenario: Scenario, server: Server, reference: Reference, setting: Setting
) -> Outcome:
    """Play one scenario on an empty cache, and judge all of its replies."""
    server.flush()
    client = Client(server, seed=name)
    hits = scenario(client, setting)
    return Outcome(hits, client.worst_error(reference))
