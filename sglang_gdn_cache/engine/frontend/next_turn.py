"""Renders a chat's next turn when a reply ends, for --gdn-cache-prefill-ahead.

The reply is parsed as it was for the client, and rendered with a message after it, so the template
itself decides what stays of the history. The scheduler cuts that last message off again.
"""

import asyncio
import logging
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sglang.srt.entrypoints.openai.protocol import (
    ChatCompletionMessageGenericParam,
    ChatCompletionMessageUserParam,
)
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers.io_struct import BaseReq, GenerateReqInput, hook_custom_types
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.datastructures import State

from sglang_gdn_cache.engine.frontend import Json, prompts, rendering
from sglang_gdn_cache.engine.frontend.exchange import Api, Exchange
from sglang_gdn_cache.engine.seams import uses

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1
"""A next turn or a control request that comes within this time finds no work begun."""
_MOST_UNDER_WAY = 64
_PLACEHOLDER = "."

# One thread, so that guesses cannot crowd out the tokenizing of requests.
_renderer = ThreadPoolExecutor(1, "gdn-ahead")
_under_way: set[asyncio.Task[None]] = set()


class NextTurn(BaseReq, kw_only=True):
    """A guess on its way to the schedulers. Only the one that has answered takes it."""

    answered: str
    """The id of the request whose reply the guess follows."""
    tokens: array
    lora_id: str | None
    extra_key: str | None
    cache_salt: str | None


hook_custom_types(NextTurn)


class Follower:
    """Follows the outputs of one chat request, and sends its guess after the last."""

    def __init__(
        self, manager: TokenizerManager, obj: GenerateReqInput, exchange: Exchange, app: State
    ) -> None:
        self._manager, self._obj, self._exchange, self._app = manager, obj, exchange, app
        self._gives_deltas = obj.stream and manager.incremental_streaming_output
        self._pieces: list[str] = []

    def note(self, output: Json) -> None:
        if self._gives_deltas:
            self._pieces.append(output["text"])
        reason = output["meta_info"]["finish_reason"]
        if reason and reason["type"] != "abort" and len(_under_way) < _MOST_UNDER_WAY:
            text = "".join(self._pieces) if self._gives_deltas else output["text"]
            # SGLang's parsers write to the reason, which the client has yet to get.
            info = output["meta_info"] | {"finish_reason": dict(reason)}
            task = asyncio.create_task(self._send(output | {"text": text, "meta_info": info}))
            _under_way.add(task)
            task.add_done_callback(_under_way.discard)

    @uses(TokenizerManager, "_dispatch_to_scheduler")
    async def _send(self, output: Json) -> None:
        """Send the guess past SGLang's books of requests, and the locks that control waits for."""
        await asyncio.sleep(_PAUSE_SECONDS)
        loop = asyncio.get_running_loop()
        try:
            tokens = await loop.run_in_executor(_renderer, self._render, output)
        # A template may refuse the longer chat, as it will when the client sends it.
        except Exception as error:
            logger.warning("No prefill ahead of a chat's next turn: %r", error)
            return
        if tokens and not self._manager.gracefully_exit:
            obj: Any = self._obj  # Its fields are lists only in a batch.
            tenant = {name: getattr(obj, name) for name in ("lora_id", "extra_key", "cache_salt")}
            turn = NextTurn(answered=obj.rid, tokens=array("q", tokens), **tenant)
            self._manager._dispatch_to_scheduler(turn)

    @uses(OpenAIServingChat, "_build_chat_response")
    def _render(self, output: Json) -> Sequence[int]:
        """Parse a reply with SGLang's own parsers, and tokenize the chat that goes on from it."""
        serving: OpenAIServingChat = self._app.openai_serving_chat
        chat = rendering.chat_of(self._exchange, self._app).model_copy(update={"logprobs": False})
        if chat.input_ids is not None or chat.messages[-1].role == "assistant":
            return []
        response: Any = serving._build_chat_response(chat, [output], 0)
        reply = response.choices[0].message
        earlier: list[Any] = [each for each in chat.messages if each.role == "assistant"]
        # Anthropic's API has its clients send reasoning back.
        drops_reasoning = self._exchange.api is not Api.MESSAGES and (
            earlier and not any(each.reasoning_content for each in earlier)
        )
        said = ChatCompletionMessageGenericParam(
            role="assistant",
            content=reply.content,
            tool_calls=reply.tool_calls,
            reasoning_content=None if drops_reasoning else reply.reasoning_content,
        )
        follows: Any = ChatCompletionMessageUserParam(role="user", content=_PLACEHOLDER)
        if reply.tool_calls:
            follows = ChatCompletionMessageGenericParam(
                role="tool", content=_PLACEHOLDER, tool_call_id=reply.tool_calls[0].id
            )
        chat = chat.model_copy(update={"messages": [*chat.messages, said, follows]})
        tokens = rendering.tokens_of(serving, chat)
        vocabulary = self._manager.model_config.token_id_vocab_size
        prompts.check(GenerateReqInput(input_ids=list(tokens)), vocabulary)
        return tokens


def may_follow(obj: GenerateReqInput) -> bool:
    """Whether a request is one prompt of text, with one reply that a next turn will hold."""
    sampling = obj.sampling_params
    return (
        isinstance(sampling, dict)
        and sampling.get("n", 1) == 1
        and sampling.get("max_new_tokens") != 0
        and not (obj.contains_mm_input() or obj.session_params)
    )
