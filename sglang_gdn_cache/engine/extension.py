"""What a patched SGLang asks of us outside the cache object. Stock cannot import this module.

The launcher loads it whether or not the cache is on, so the heavy imports wait.
"""

from __future__ import annotations

import argparse
import contextlib
import pkgutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from sglang_gdn_cache.engine.frontend import hints
from sglang_gdn_cache.engine.launch import flags
from sglang_gdn_cache.engine.seams.points import EXTENSION_MODULE, POINTS

if TYPE_CHECKING:
    from fastapi.routing import APIRoute
    from starlette.requests import Request
    from starlette.types import Receive, Scope, Send

    from sglang_gdn_cache.engine.hooks.generation import Outputs
    from sglang_gdn_cache.engine.seams.client_shapes import Generation, TokenizerManager


def _interfaces() -> Iterator[type]:
    """With part of the series the plugin still loads, so that start-up can say what is missing."""
    for owner in dict.fromkeys(point.rpartition(".")[0] for point in POINTS):
        if owner.startswith(EXTENSION_MODULE):
            with contextlib.suppress(ImportError, AttributeError):
                yield pkgutil.resolve_name(owner)


class GdnExtension(*_interfaces()):  # type: ignore[misc]
    def add_cli_args(self, parser: argparse.ArgumentParser) -> None:
        flags.add_options(parser, with_enable_flag=False)

    def read_cli_args(self, args: argparse.Namespace) -> None:
        flags.read_options(args)

    def state_slots_per_request(self) -> int | None:
        from sglang_gdn_cache.engine.hooks.sizing import slots_per_request

        return slots_per_request()

    def generate_request(
        self,
        generate: Callable[..., Outputs],
        manager: TokenizerManager,
        obj: object,
        request: Request | None,
    ) -> Outputs:
        from sglang_gdn_cache.engine.hooks import generation

        return generation.generate_request(generate, manager, obj, request)

    def validate_request(self, obj: Generation, input_ids: Sequence[int] | None) -> None:
        hints.check_request(obj, input_ids)

    async def handle_route(
        self,
        handle: Callable[..., Awaitable[None]],
        route: APIRoute,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        from sglang_gdn_cache.engine.hooks import routes

        await routes.handle(handle, route, scope, receive, send)

    def read_body(self, request: Request, body: object) -> None:
        from sglang_gdn_cache.engine.hooks import routes

        routes.note_body(request, body)
