"""Makes SGLang load its plugins before it resolves its arguments, on every kind of device.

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

    # This is the resolution's first step. SGLang looks up a later step's hooks only at that step.
    register_resolution_hook("validate_removed_options")(_load_plugins)


def _load_plugins(server_args: Any, previous: Callable[[Any], None]) -> None:
    from sglang.srt.plugins import load_plugins

    # `enable_gdn_cache` is a field only where patches/ has been applied.
    if server_args.radix_cache_backend or getattr(server_args, "enable_gdn_cache", False):
        load_plugins()
    previous(server_args)
