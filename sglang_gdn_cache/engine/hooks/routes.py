"""The wrappers around SGLang's HTTP routes. They see each body as the client sees it."""

import functools
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from fastapi import HTTPException
from fastapi.routing import APIRoute
from sglang.srt.entrypoints.http_server import ORJSONRequest, ORJSONRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from sglang_gdn_cache.engine.frontend import Json, adjustments, anthropic, billing, keepalive, salts
from sglang_gdn_cache.engine.frontend.exchange import CURRENT, REPORTING, SCOPE_KEY, Api, Exchange
from sglang_gdn_cache.engine.frontend.replies import with_reports
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams import wraps

# By the name of the route's function, since some paths can be configured. Any other route gets
# its salt honoured and its stream kept alive, and nothing else.
APIS = {
    "generate_request": Api.NATIVE,
    "vertex_generate": Api.VERTEX,
    "openai_v1_chat_completions": Api.CHAT,
    "sagemaker_invocations": Api.CHAT,
    "openai_v1_completions": Api.COMPLETIONS,
    "v1_responses_request": Api.RESPONSES,
    "v1_retrieve_responses": Api.RESPONSES,
    "anthropic_v1_messages": Api.MESSAGES,
    "anthropic_v1_count_tokens": Api.COUNT_TOKENS,
    "ollama_chat": Api.OLLAMA,
    "ollama_generate": Api.OLLAMA,
    "v1_decisions_request": Api.DECISIONS,
    "systemone_decisions": Api.DECISIONS,
    "openai_v1_audio_transcriptions": Api.TRANSCRIPTIONS,
}
_NATIVE = (Api.NATIVE, Api.VERTEX)
_ANTHROPIC = (Api.MESSAGES, Api.COUNT_TOKENS)
_WITH_A_SYSTEM_PROMPT = (*_ANTHROPIC, Api.CHAT, Api.RESPONSES, Api.OLLAMA)
_FILLERS = {Api.MESSAGES: keepalive.PING, Api.OLLAMA: keepalive.SPACE}

_STORED_REPORTS = 16384
_stored: OrderedDict[str, dict[int, Json]] = OrderedDict()


@wraps(ORJSONRoute, "handle")
async def handle(
    original: Callable[..., Awaitable[None]],
    route: APIRoute,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """Write the report into a reply, keep a silent stream alive, and turn a refusal into a 400."""
    if not settings.enabled():
        return await original(route, scope, receive, send)
    api = APIS.get(route.name, Api.OTHER)
    client = keepalive.KeepAlive(send, _FILLERS.get(api, keepalive.BLANK_LINES))
    exchange = Exchange(api, client, adjustments.Adjustments(adjustments.counters()))
    scope[SCOPE_KEY] = exchange
    CURRENT.set(exchange)
    try:
        if api in (*REPORTING, *_NATIVE):
            await _serve(original, route, scope, receive, exchange)
        else:
            await original(route, scope, receive, client.send)
    finally:
        client.stop()


async def _serve(
    original: Callable[..., Awaitable[None]],
    route: APIRoute,
    scope: Scope,
    receive: Receive,
    exchange: Exchange,
) -> None:
    """Run a route with the report written into its reply, and a refusal turned into a 400."""
    exchange.reports = _stored.get(scope["path_params"].get("response_id"), {})
    try:
        await original(route, scope, receive, functools.partial(_send, exchange))
    # Each route has its own way to fail on a refusal, and not all of them give a 400.
    except Exception:
        if exchange.refusal is None:
            raise
    if exchange.refusal is None or exchange.accepted:
        return await exchange.release()
    if exchange.api not in (*_NATIVE, Api.OLLAMA):
        raise HTTPException(400, exchange.refusal)
    error = exchange.refusal if exchange.api is Api.OLLAMA else {"message": exchange.refusal}
    await JSONResponse({"error": error}, 400)(scope, receive, exchange.client.send)


@wraps(ORJSONRequest, "json")
async def read_body(original: Callable[..., Awaitable[object]], request: Request) -> object:
    """Keep the fields that SGLang's models drop, and edit a body before they validate it."""
    body = await original(request)
    _note_body(request, body)
    return body


def _note_body(request: Request, body: object) -> None:
    exchange: Exchange | None = request.scope.get(SCOPE_KEY)
    if exchange is None or exchange.api is Api.NATIVE or not isinstance(body, dict):
        return
    if exchange.body is body:
        return
    exchange.body, exchange.salt = body, salts.salt_in(body)
    if exchange.api is Api.DECISIONS:
        body.pop(salts.FIELD, None)  # Their models refuse a field that they do not know.
    if exchange.api is Api.CHAT and "messages" not in body:
        exchange.api = Api.COMPLETIONS  # SageMaker's one route serves both.
    if exchange.api in _ANTHROPIC:
        exchange.only_warms = anthropic.take_zero_max_tokens(body)
    if exchange.api in _WITH_A_SYSTEM_PROMPT and settings.current().billing_header == "drop":
        billing.drop_block(body, skips_empty_parts=exchange.api in _ANTHROPIC)


def keep_for_retrieval(response_id: str, exchange: Exchange) -> None:
    """Keep a reply's reports, since the Responses API can serve the reply again by its id."""
    _stored[response_id] = exchange.reports
    if len(_stored) > _STORED_REPORTS:
        _stored.popitem(last=False)


async def _send(exchange: Exchange, message: Message) -> None:
    if message["type"] != "http.response.body":
        exchange.held.append(message)
        return
    if exchange.api in REPORTING:
        message = {**message, "body": with_reports(exchange, message.get("body", b""))}
    if exchange.accepted and not exchange.held:
        return await exchange.client.send(message)
    exchange.held.append(message)
    streams = message.get("more_body", False)
    headers = MutableHeaders(scope=exchange.held[0])
    if "content-length" in headers and not streams:
        headers["content-length"] = str(len(message["body"]))
    if exchange.accepted or (exchange.refusal is None and not streams):
        await exchange.accept()
