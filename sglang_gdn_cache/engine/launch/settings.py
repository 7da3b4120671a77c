"""The cache's own options.

SGLang drops arguments that it does not know, so each option travels to the server's
subprocesses in an environment variable. That is also how the Python `Engine` takes them.
"""

import functools
import os
from dataclasses import dataclass, field, fields
from typing import TypeVar

BACKEND = "gdn"
ENABLE_FLAG = "--enable-gdn-cache"
ENABLED_VARIABLE = "SGLANG_GDN_CACHE_ACTIVE"

_T = TypeVar("_T", bool, int, str)


def _option(default: _T, text: str, **limits: object) -> _T:
    return field(default=default, metadata={"help": text, **limits})


@dataclass(frozen=True)
class Settings:
    eviction: str = _option(
        "learned",
        "Which checkpoints leave when memory is full.",
        choices=("learned", "greedy-dual", "lru"),
    )
    tail_tokens: int = _option(
        16,
        "How many tokens at a prompt's end the next turn may rewrite, for prompts without "
        "chat markers. The prompt's checkpoint goes before them.",
        least=1,
    )
    split_tokens: int = _option(
        128,
        "The tokens that a checkpoint must save for a request to wait for it, or, in a mode "
        "that cuts prefills, to be worth one more forward.",
        least=1,
    )
    chunk_tokens: int = _option(
        512,
        "A prefill chunk's end becomes a checkpoint if it is this far from the previous one.",
        least=1,
    )
    max_waits: int = _option(
        3,
        "How many prefills of a shared prefix a request may wait for, instead of computing "
        "that prefix too. 0 never waits.",
        least=0,
    )
    billing_header: str = _option(
        "drop",
        "What to do with the x-anthropic-billing-header block of a system prompt, which changes "
        "on each call. Kept, it makes all that follows it miss.",
        choices=("drop", "keep"),
    )
    keys: str = _option(
        "shared",
        "Whether requests with different prompt_cache_key values share checkpoints, as in stock "
        "SGLang, or have separate caches. A cache_salt always separates.",
        choices=("separate", "shared"),
    )
    max_hold_seconds: int = _option(
        300,
        "How long after its arrival a request with no cached context may be held back, so that "
        "it does not displace the contexts in use. 0 holds no one back.",
        least=0,
    )
    host_kv_ratio: int = _option(
        11,
        "With unified memory, the bytes of --hicache-size that go to KV for each that goes to "
        "states. Lower it for short conversations; 1 is SGLang's own split.",
        least=1,
    )
    block_events: str = _option(
        "all",
        "Which blocks the events of --kv-events-config announce: all whose KV is cached, or "
        "only those that lead to a checkpoint.",
        choices=("all", "restorable"),
    )
    prefill_ahead: bool = _option(
        False,
        "When a chat's reply ends, use idle time to compute the history as the template will "
        "rewrite it for the next turn. `sglang-gdn-cache explain` says whether that would pay.",
        switch=True,
    )
    adopt_store: bool = _option(
        False,
        "Vouch that this server's weights, adapters and settings wrote the files that an earlier "
        "release left in storage, and convert those at start-up. One start is enough.",
        switch=True,
    )

    @classmethod
    def from_environment(cls) -> "Settings":
        given = ((option.name, os.environ.get(variable_of(option.name))) for option in fields(cls))
        values = {name: parse(name, text) for name, text in given if text is not None}
        return cls(**values)  # type: ignore[arg-type]


@functools.cache
def current() -> Settings:
    """The settings of the server that this process belongs to."""
    return Settings.from_environment()


def flag_of(name: str) -> str:
    return "--gdn-cache-" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "SGLANG_GDN_CACHE_" + name.upper()


def parse(name: str, text: str) -> int | str:
    """The value of option `name`. Raises ValueError, naming the flag, on a bad one."""
    limits = Settings.__dataclass_fields__[name].metadata
    if "choices" in limits:
        if text in limits["choices"]:
            return text
        expected = "one of " + ", ".join(limits["choices"])
    elif "switch" in limits:
        if text.lower() in ("1", "true", "0", "false"):
            return text.lower() in ("1", "true")
        expected = "1, true, 0 or false"
    else:
        if text.strip().isdecimal() and int(text) >= limits["least"]:
            return int(text)
        expected = f"a whole number, at least {limits['least']}"
    raise ValueError(f"{flag_of(name)} ({variable_of(name)}) must be {expected}; got {text!r}")


def require_events(block_events: str | None, kv_events_config: str | None) -> None:
    if block_events == "restorable" and not kv_events_config:
        raise ValueError(
            f"{flag_of('block_events')} restorable needs --kv-events-config, without which no "
            "events are published. Add it."
        )


def enabled() -> bool:
    """Whether this process belongs to a server that runs the cache."""
    return ENABLED_VARIABLE in os.environ


def only_decodes(disaggregation_mode: str) -> bool:
    """Whether this is a decode server, which keeps SGLang's cache and takes only our front end."""
    return disaggregation_mode == "decode"


def caches(disaggregation_mode: str) -> bool:
    """Whether this process belongs to a server whose scheduler runs our cache."""
    return enabled() and not only_decodes(disaggregation_mode)


def set_enabled(on: bool) -> None:
    if on:
        os.environ[ENABLED_VARIABLE] = "1"
    else:
        os.environ.pop(ENABLED_VARIABLE, None)
