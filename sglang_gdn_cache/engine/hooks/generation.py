"""The wrappers of the tokenizer manager, through which all routes and `Engine` reach the model."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Callable, Sized
from typing import cast

from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.requests import Request

from sglang_gdn_cache.engine.frontend import (
    Json,
    conversations,
    hints,
    instructions,
    keys,
    marks,
    next_turn,
    parts,
    prompts,
    rendering,
    salts,
)
from sglang_gdn_cache.engine.frontend.adjustments import Field
from sglang_gdn_cache.engine.frontend.exchange import (
    REPORT_KEY,
    REPORTING,
    SCOPE_KEY,
    Api,
    Exchange,
)
from sglang_gdn_cache.engine.frontend.marks import Mark
from sglang_gdn_cache.engine.hooks import routes
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams import wraps, writes

logger = logging.getLogger(__name__)

Outputs = AsyncGenerator[Json | list[Json], None]

_OPENAI = (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES)
_OPEN_WITH_THEIR_FIRST_OUTPUT = (Api.CHAT, Api.COMPLETIONS)
_CHAT_KEYS = {Api.CHAT: "messages", Api.MESSAGES: "messages", Api.RESPONSES: "input"}
_affinity = keys.Affinity()


@wraps(TokenizerManager, "generate_request")
def generate_request(
    original: Callable[..., Outputs],
    manager: TokenizerManager,
    obj: object,
    request: Request | None = None,
) -> Outputs:
    """Refuse a prompt that would stop the scheduler, and apply a body's salt, key and marks."""
    if settings.enabled():
        if isinstance(obj, GenerateReqInput):
            return _generate(original, manager, obj, request)
        if isinstance(obj, EmbeddingReqInput) and (exchange := _exchange_of(request)):
            salts.carry(obj, exchange.salt)
    return original(manager, obj, request)


@wraps(TokenizerManager, "_validate_one_request")
def validate_request(
    original: Callable[..., None],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    input_ids: Sized | None,
    **kwargs: object,
) -> None:
    """Refuse a bad hint with a 400, now that the prompt's length is known."""
    if settings.enabled():
        hints.check_request(obj, input_ids)
    original(manager, obj, input_ids, **kwargs)


def _exchange_of(request: Request | None) -> Exchange | None:
    return request.scope.get(SCOPE_KEY) if request else None


async def _generate(
    original: Callable[..., Outputs],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    request: Request | None,
) -> Outputs:
    exchange, follower = _exchange_of(request), None
    async with contextlib.AsyncExitStack() as stack:
        try:
            prompts.check(obj, manager.model_config.token_id_vocab_size)
            if request and exchange:
                await _apply_salt(exchange, obj, request)
        except ValueError as error:
            if exchange and not exchange.accepted:
                exchange.refusal = str(error)
            raise
        # A later turn of a built-in tool inherits what the first was given.
        if request and exchange and not exchange.has_begun:
            exchange.has_begun = True
            _apply_key(exchange, obj, manager.elastic_worker_count, stack)
            await _apply_marks(exchange, obj, request)
            if isinstance(obj.sampling_params, dict):  # A list is a batch of several conversations.
                conversations.carry(request.headers, obj.sampling_params)
            if key := _CHAT_KEYS.get(exchange.api):
                _read_chat(exchange, key, manager, obj, request)
                if settings.current().prefill_ahead and next_turn.may_follow(obj):
                    follower = next_turn.Follower(manager, obj, exchange, request.app.state)
            if exchange.api is Api.RESPONSES:
                routes.keep_for_retrieval(str(obj.rid), exchange)
            await exchange.accept()
            if obj.stream and exchange.api in _OPEN_WITH_THEIR_FIRST_OUTPUT:
                exchange.client.watch()
        outputs = await stack.enter_async_context(
            contextlib.aclosing(original(manager, obj, request))
        )
        async for output in outputs:
            if exchange and exchange.api in REPORTING:
                _note_reports(exchange, output)
            if follower is not None:
                follower.note(cast(Json, output))
            yield output


def _read_chat(
    exchange: Exchange, key: str, manager: TokenizerManager, obj: GenerateReqInput, request: Request
) -> None:
    """Note what a chat's body shows of its prompt, and its tokens do not."""
    if (tokenizer := manager.tokenizer) is not None:
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        parts.carry(exchange.body.get(key), encode, _sampling(obj))
    app = request.app.state
    if exchange.api is Api.RESPONSES and not app.openai_serving_responses.supports_inline_system:
        exchange.moved = instructions.moved_in(exchange.body)


async def _apply_salt(exchange: Exchange, obj: GenerateReqInput, request: Request) -> None:
    if exchange.api is Api.TRANSCRIPTIONS:
        exchange.salt = (await request.form()).get(salts.FIELD)
    instances = exchange.body.get("instances") if exchange.api is Api.VERTEX else None
    salts.apply(obj, exchange.salt, instances)


@writes(GenerateReqInput, "extra_key", "routed_dp_rank")
def _apply_key(
    exchange: Exchange, obj: GenerateReqInput, ranks: int, stack: contextlib.AsyncExitStack
) -> None:
    """Let `prompt_cache_key` pick a data-parallel rank and, on request, a namespace."""
    if exchange.api in _OPENAI and (key := keys.key_of(exchange.body, exchange.adjusted)):
        if settings.current().keys == "separate":
            obj.extra_key = keys.separated(obj.extra_key, key)
        # A decode server works out the prefill server's rank from the room.
        if ranks > 1 and obj.routed_dp_rank is None and obj.bootstrap_room is None:
            obj.routed_dp_rank = stack.enter_context(_affinity.rank_for(key, ranks))


@writes(GenerateReqInput, "sampling_params")
async def _apply_marks(exchange: Exchange, obj: GenerateReqInput, request: Request) -> None:
    """Pass a body's marks on as hints, and let a request that only warms generate nothing."""
    options = marks.Options()
    if exchange.api in _OPENAI:
        options = marks.cache_options(exchange.body, exchange.adjusted)
    if exchange.only_warms or options.prewarm:
        obj.sampling_params = _sampling(obj) | {"max_new_tokens": 0, "min_new_tokens": 0}
    try:
        if found := _marks_of(exchange, options):
            await _place(exchange, found, obj, request)
    # A template may refuse a shortened chat. The request itself is sound, and is served.
    except Exception as error:
        logger.warning("No checkpoints for a request's marks: %r", error)
        sentence = "The marks are left out: the chat could not be rendered around them."
        exchange.adjusted.add(Field.MARK, sentence)


def _marks_of(exchange: Exchange, options: marks.Options) -> list[Mark]:
    if exchange.api is Api.MESSAGES:
        return marks.anthropic_marks(exchange.body, exchange.adjusted)
    if key := _CHAT_KEYS.get(exchange.api):
        return marks.openai_marks(exchange.body, key, options, exchange.adjusted)
    return []


async def _place(
    exchange: Exchange, found: list[Mark], obj: GenerateReqInput, request: Request
) -> None:
    """Turn the latest marks into hints, as many as there is room for."""
    room, why = hints.room_for_marks(_sampling(obj)), f"the limit is {hints.MAX_HINTS} hints"
    if exchange.api is Api.CHAT and exchange.body.get("input_ids") is not None:
        room, why = 0, "input_ids is the prompt"
    surplus = max(len(found) - room, 0)
    for mark in found[:surplus]:
        marks.leave_out(mark.path, why, exchange.adjusted)
    if not (found := found[surplus:]):
        return
    paths, tenant = [mark.path for mark in found], [obj.cache_salt, obj.extra_key, obj.lora_path]
    # Off the loop, as SGLang's own tokenizing of a chat is.
    placed = await asyncio.to_thread(
        rendering.hints_for, exchange.api, exchange.body, paths, tenant, request.app.state
    )
    for mark, hint in zip(found, placed, strict=True):
        if hint is None:
            marks.leave_out(mark.path, "its depth in the prompt is unknown", exchange.adjusted)
        else:
            exchange.hints[mark] = hint
    hints.add(_sampling(obj), exchange.ttls())


def _sampling(obj: GenerateReqInput) -> Json:
    """The routes that read marks give all the prompts of a body the same parameters."""
    return cast(Json, obj.sampling_params)


def _note_reports(exchange: Exchange, output: Json | list[Json]) -> None:
    for position, each in enumerate(output if isinstance(output, list) else [output]):
        index, info = each.get("index", position), each["meta_info"]
        if index in exchange.reports or (report := info.get(REPORT_KEY)) is None:
            continue
        for mark, hint in list(exchange.hints.items()):
            if hints.depth_of(hint, info["prompt_tokens"]) is None:
                marks.leave_out(mark.path, "it lies outside the prompt", exchange.adjusted)
                del exchange.hints[mark]
        notes = {"adjusted": exchange.adjusted.sentences, "moved": exchange.moved}
        exchange.reports[index] = report | {name: note for name, note in notes.items() if note}
