"""The launcher's flags, and what they change in SGLang's own settings."""

import argparse
import functools
import os
from dataclasses import fields

from sglang_gdn_cache.engine import version
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.settings import BACKEND, ENABLE_FLAG, Settings


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sglang-gdn-cache")
    if not version.is_patched():  # A patched SGLang has this flag already.
        group.add_argument(
            ENABLE_FLAG,
            action="store_true",
            help="Cache prefixes of a hybrid linear-attention model with sglang-gdn-cache. "
            f"The same as --radix-cache-backend {BACKEND}.",
        )
    for option in fields(Settings):
        if "switch" in option.metadata:
            flag, text = settings.flag_of(option.name), option.metadata["help"]
            group.add_argument(flag, action="store_true", default=None, help=text)
            continue
        choices = option.metadata.get("choices")
        group.add_argument(
            settings.flag_of(option.name),
            type=functools.partial(_parse, option.name),
            metavar="{" + ",".join(choices) + "}" if choices else "N",
            help=f"{option.metadata['help']} Default: {option.default}.",
        )


def read_options(args: argparse.Namespace) -> None:
    """Select the back end, and put each option that was given in its environment variable."""
    backend = getattr(args, "radix_cache_backend", None)
    if getattr(args, "enable_gdn_cache", False):
        _refuse_another(backend)
        backend = args.radix_cache_backend = BACKEND
    if backend == BACKEND:
        require_supported_sglang()
    for option in fields(Settings):
        value = getattr(args, f"gdn_cache_{option.name}", None)
        if value is None:
            continue
        if backend != BACKEND:
            raise ValueError(f"{settings.flag_of(option.name)} needs {ENABLE_FLAG}. Add it.")
        os.environ[settings.variable_of(option.name)] = str(value)
    settings.require_events(
        getattr(args, "gdn_cache_block_events", None), getattr(args, "kv_events_config", None)
    )


def read_keywords(kwargs: dict[str, object]) -> None:
    """Turn `enable_gdn_cache=True` into the keyword that a stock SGLang knows."""
    if kwargs.pop("enable_gdn_cache", False):
        _refuse_another(kwargs.get("radix_cache_backend"))
        kwargs["radix_cache_backend"] = BACKEND


def require_supported_sglang() -> None:
    if refusal := version.refusal():
        raise ValueError(f"{refusal}, or drop {ENABLE_FLAG}.")


def _refuse_another(backend: object) -> None:
    if backend not in (None, BACKEND):
        raise ValueError(
            f"{ENABLE_FLAG} conflicts with --radix-cache-backend {backend}. Drop one of them."
        )


def _parse(name: str, text: str) -> int | str:
    try:
        return settings.parse(name, text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
