"""Has SGLang load its plugins in time for a cache back end, on every kind of device.

`launch_server(ServerArgs(...))` resolves its arguments first and loads plugins afterwards, too late
for a plugin to take part in the resolution. The only code of a package that SGLang runs sooner is
its platform entry point, which is why this module is here.
"""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def register() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    # The first step. SGLang looks up each later step's hooks when it gets there.
    register_resolution_hook("validate_removed_options")(_load_plugins)


def _load_plugins(server_args: Any, previous: Callable[[Any], None]) -> None:
    from sglang.srt.plugins import load_plugins

    # Only an SGLang with patches/ has the second field.
    if server_args.radix_cache_backend or getattr(server_args, "enable_gdn_cache", False):
        load_plugins()
    previous(server_args)
