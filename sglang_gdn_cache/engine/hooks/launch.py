"""The wrappers of SGLang's launcher. They are in place with or without the flag."""

import argparse
from collections.abc import Callable

from sglang.srt import server_args
from sglang.srt.server_args import ServerArgs

from sglang_gdn_cache.engine.launch import flags
from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.seams import wraps

Original = Callable[..., object]


@wraps(ServerArgs, "add_cli_args", at_launch=True)
def add_cli_args(original: Original, parser: argparse.ArgumentParser) -> None:
    """Add our flags to the launcher's parser."""
    original(parser)
    flags.add_options(parser)


@wraps(ServerArgs, "from_cli_args", at_launch=True)
def from_cli_args(original: Original, cls: type, args: argparse.Namespace) -> object:
    """Read our flags, which `ServerArgs` would drop."""
    flags.read_options(args)
    return original(cls, args)


@wraps(server_args, "translate_renamed_kwargs", at_launch=True)
def from_keywords(original: Original, kwargs: dict[str, object]) -> object:
    """Let `Engine` take the flag as the keyword `enable_gdn_cache`."""
    flags.read_keywords(kwargs)
    return original(kwargs)


@wraps(ServerArgs, "check_server_args", at_launch=True)
def check_server_args(original: Original, args: Arguments) -> object:
    """Turn the cache on or off by the settings that are about to be served."""
    # The flags must work even on an SGLang in which this module finds a name missing.
    from sglang_gdn_cache.engine.launch import resolution

    resolution.at_launch(args)
    return original(args)
