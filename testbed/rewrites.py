"""Situations in which the next prompt parts from the last one before its end.

They come from public bug reports. Each plays its requests as in `scenarios.py`, and its lengths
grow with `Setting.size`. The first three are learned, and are judged after two rewrites.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Any

from sglang_gdn_cache.cpu.tokenizer import WORD_IDS, build_tokenizer
from sglang_gdn_cache.harness.client import Client, cached
from testbed.scenarios import SIZE, Hit, Scenario, Setting

Chat = list[dict[str, Any]]

# How far short of an earlier parting a rung may be.
_RUNG = 256

_tokenizer = functools.cache(build_tokenizer)


def words(client: Client, setting: Setting, count: int, spread: int = 0) -> str:
    """Text of `count` tokens at the usual size, and of up to `spread` more."""
    count += client.tokens(1)[0] % (spread + 1)
    tokens = client.tokens(count * setting.size // SIZE)
    return str(_tokenizer().decode([WORD_IDS[token % len(WORD_IDS)] for token in tokens]))


def said(role: str, content: object, **more: object) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def render(chat: Chat) -> list[int]:
    text = _tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return list(_tokenizer().encode(text, add_special_tokens=False))


def shared(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, one, other)))


def turns(client: Client, setting: Setting, chats: Iterator[Chat], **fields: Any) -> list[Hit]:
    """Send each chat, and expect every one after the first to restore all that it shares."""
    prompts = list(map(render, chats))
    found = [cached(client.ask(prompt, 4, **fields)) for prompt in prompts]
    # With pages, two partings do not tell on which side of a page boundary the next will fall.
    return [
        Hit(tokens, (shared(*pair) // setting.page - (setting.page > 1)) * setting.page)
        for tokens, pair in zip(found[1:], pairwise(prompts), strict=True)
    ]


def stubbed_results(
    client: Client, setting: Setting, steps: int = 6, kept: int = 2, every: int = 1
) -> Iterator[Chat]:
    """A tool loop in which, at `every` so many steps, all but the newest results become stubs."""
    chat = [said("system", words(client, setting, 300)), said("user", words(client, setting, 60))]
    for step in range(1, steps + 1):
        call = {"function": {"name": "read", "arguments": {"path": words(client, setting, 9, 40)}}}
        chat.append(said("assistant", "", tool_calls=[call]))
        chat.append(said("tool", words(client, setting, 150, 150)))
        for message in chat[3::2][:-kept] if step % every == 0 else ():
            message["content"] = "[left out]"
        yield chat


def memory_notes(client: Client, setting: Setting, steps: int = 5) -> Iterator[Chat]:
    chat = [said("system", words(client, setting, 40))]
    for _ in range(steps):
        question = said("user", words(client, setting, 80, 150))
        yield [*chat, said("user", "[memory] " + words(client, setting, 91)), question]
        chat += question, said("assistant", words(client, setting, 60, 60))


def reminders(client: Client, setting: Setting, steps: int = 4) -> Iterator[Chat]:
    chat, reminder = [said("system", words(client, setting, 40))], words(client, setting, 29)
    for _ in range(steps):
        question = words(client, setting, 100, 300)
        yield [*chat, said("user", f"{question} {reminder}")]
        chat += said("user", question), said("assistant", words(client, setting, 60, 60))


def _last(count: int, chats: Callable[[Client, Setting], Iterator[Chat]]) -> Scenario:
    return lambda client, setting: turns(client, setting, chats(client, setting))[-count:]


def begun_replies(client: Client, setting: Setting) -> list[Hit]:
    chat = [said("system", words(client, setting, 35)), said("user", words(client, setting, 400))]
    prompt, length = render(chat)[:-2], 70 * setting.size // SIZE
    client.ask(prompt + client.tokens(length), 4)
    reply = client.ask(prompt + client.tokens(length), 4)
    return [Hit(cached(reply), len(prompt) // setting.page * setting.page)]


def scored_endings(client: Client, setting: Setting) -> list[Hit]:
    context = client.tokens(400 * setting.size // SIZE)
    start = len(context) - 1
    for _ in range(2):
        reply = client.ask(context + client.tokens(40), logprob_start_len=start)
    return [Hit(cached(reply), start // setting.page * setting.page)]


def rising_cursor(client: Client, setting: Setting) -> list[Hit]:
    text, suffix = client.tokens(700 * setting.size // SIZE), client.tokens(120)
    cursors = range(len(text), len(text) - 160, -40)
    found = [cached(client.ask(text[:cursor] + suffix, 4)) for cursor in cursors]
    return [Hit(tokens, at - _RUNG) for tokens, at in zip(found[2:], cursors[2:], strict=True)]


def rolled_back_reply(client: Client, setting: Setting) -> list[Hit]:
    prompt = render([said("user", "Go on")])
    reply = client.ask(prompt, 560 * setting.size // SIZE)["output_ids"]
    client.ask(prompt + reply[:-120], 4)
    return [Hit(cached(client.ask(prompt := prompt + reply[:-200], 4)), len(prompt) - _RUNG)]


def aborted_reply(client: Client, setting: Setting) -> list[Hit]:
    prompt, is_aborted = render([said("user", "Go on")]), False
    for reply in client.stream(prompt, 4000, rid="to-abort", sampling={"ignore_eos": True}):
        if not is_aborted and (is_aborted := len(reply["output_ids"]) >= 140):
            client.server.post("/abort_request", {"rid": "to-abort"}).raise_for_status()
    prompt += reply["output_ids"]
    # Off a page, only a state that was saved in mid-reply can serve.
    at_least = len(prompt) - 1 if setting.page == 1 else 0
    return [Hit(cached(client.ask(prompt, 4)), at_least)]


REWRITES: dict[str, Scenario] = {
    "Old tool results become stubs": _last(2, stubbed_results),
    "A memory note before each question": _last(2, memory_notes),
    "A reminder ends each last message": _last(1, reminders),
    "Two starts of one reply": begun_replies,
    "Two scored endings": scored_endings,
    "A cursor moves up": rising_cursor,
    "A reply is rolled back twice": rolled_back_reply,
    "An aborted reply is sent back": aborted_reply,
}
