"""The wrapper of `generate_request`, through which every route and the `Engine` reach the model."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable

from sglang.srt.managers.io_struct import GenerateReqInput
from starlette.requests import Request

from sglang_gdn_cache.engine.frontend import hints, keys, marks, prompts, rendering, routes
from sglang_gdn_cache.engine.frontend.exchange import SCOPE_KEY, Api, Exchange
from sglang_gdn_cache.engine.frontend.marks import Json, Mark
from sglang_gdn_cache.engine.frontend.report import KEY
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams.client_shapes import Generation, TokenizerManager

Outputs = AsyncGenerator[Json | list[Json], None]

_OPENAI = (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES)
_affinity = keys.Affinity()


def generate_request(
    original: Callable[..., Outputs],
    manager: TokenizerManager,
    obj: object,
    request: Request | None = None,
) -> Outputs:
    if not settings.enabled() or not isinstance(obj, GenerateReqInput):
        return original(manager, obj, request)
    return _generate(original, manager, obj, request)


async def _generate(
    original: Callable[..., Outputs],
    manager: TokenizerManager,
    obj: Generation,
    request: Request | None,
) -> Outputs:
    exchange: Exchange | None = request.scope.get(SCOPE_KEY) if request else None
    async with contextlib.AsyncExitStack() as stack:
        try:
            prompts.check(obj, manager.model_config.token_id_vocab_size)
            if request and exchange:
                await _apply_marks(exchange, obj, request)
                _apply_key(exchange, obj, manager.elastic_worker_count, stack)
        except ValueError as error:
            if exchange and not exchange.accepted:
                exchange.refusal = str(error)
            raise
        if exchange:
            if exchange.api is Api.RESPONSES:
                routes.keep_for_retrieval(obj.rid, exchange)
            await exchange.accept()
        outputs = await stack.enter_async_context(
            contextlib.aclosing(original(manager, obj, request))
        )
        async for output in outputs:
            if exchange and exchange.api is not Api.NATIVE:
                _note_reports(exchange, output)
            yield output


async def _apply_marks(exchange: Exchange, obj: Generation, request: Request) -> None:
    api, body = exchange.api, exchange.body
    if api in _OPENAI and marks.cache_options(body).get("prewarm"):
        exchange.only_warms = True
    if exchange.only_warms:
        obj.sampling_params |= {"max_new_tokens": 0, "min_new_tokens": 0}
    if found := _marks_of(api, body):
        # Off the loop, as SGLang's own tokenizing of a chat is.
        placed = await asyncio.to_thread(rendering.hints_for, api, body, found, request.app.state)
        hints.add(obj.sampling_params, placed)


def _marks_of(api: Api, body: Json) -> list[Mark]:
    if api is Api.MESSAGES:
        return marks.anthropic_marks(body)
    if api is Api.RESPONSES:
        return marks.openai_marks(body, "input")
    # With `input_ids`, the messages are not the prompt.
    if api is Api.CHAT and body.get("input_ids") is None:
        return marks.openai_marks(body, "messages")
    return []


def _apply_key(
    exchange: Exchange, obj: Generation, ranks: int, stack: contextlib.AsyncExitStack
) -> None:
    if exchange.api in _OPENAI and (key := keys.key_of(exchange.body)):
        if settings.current().keys == "separate":
            obj.extra_key = keys.separated(obj.extra_key, key)
        # A decode server works out the prefill server's rank from the room.
        if ranks > 1 and obj.routed_dp_rank is None and obj.bootstrap_room is None:
            obj.routed_dp_rank = stack.enter_context(_affinity.rank_for(key, ranks))


def _note_reports(exchange: Exchange, output: Json | list[Json]) -> None:
    for position, each in enumerate(output if isinstance(output, list) else [output]):
        if (report := each["meta_info"].get(KEY)) is not None:
            exchange.reports[each.get("index", position)] = report
