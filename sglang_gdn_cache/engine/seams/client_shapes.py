"""The shapes of what the HTTP process and the tokenizer manager touch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from sglang_gdn_cache.engine.seams.shapes import shape_of

Json = dict[str, Any]
"""A body as its client sent it, or a reply."""
Prompt = str | Sequence[int]


class Tokenizer(Protocol):
    """One of `transformers`."""

    added_tokens_decoder: Mapping[int, object]
    all_special_ids: Sequence[int]
    bos_token_id: int | None

    def encode(self, text: str, add_special_tokens: bool = True) -> Sequence[int]: ...
    def decode(self, token_ids: Sequence[int]) -> str: ...
    def apply_chat_template(self, conversation: Sequence[object], **options: object) -> object: ...


@shape_of("managers.io_struct.GenerateReqInput")
class Generation(Protocol):
    rid: str
    text: str
    stream: bool
    input_ids: Sequence[int] | None
    sampling_params: Json
    session_params: object
    extra_key: str | list[str] | None
    cache_salt: str | list[str] | None
    lora_path: object
    routed_dp_rank: int | None
    bootstrap_room: int | list[int] | None


@shape_of("managers.io_struct.EmbeddingReqInput")
class Embedding(Protocol):
    sampling_params: Json | list[Json] | None


@shape_of("configs.model_config.ModelConfig")
class Vocabulary(Protocol):
    token_id_vocab_size: int


@shape_of("managers.tokenizer_manager.TokenizerManager")
class TokenizerManager(Protocol):
    tokenizer: Tokenizer
    model_config: Vocabulary
    elastic_worker_count: int


# The table lists the private methods below, since a patched SGLang is not held to them.


class ChatServing(Protocol):
    tokenizer_manager: TokenizerManager

    def _convert_to_internal_request(self, request: object) -> tuple[Generation, object]: ...


class MessagesServing(Protocol):
    openai_serving_chat: ChatServing

    def _convert_to_chat_completion_request(self, anthropic_request: object) -> object: ...


class ResponsesServing(ChatServing, Protocol):
    async def _make_request(
        self, request: object, prev_response: None, tokenizer: Tokenizer
    ) -> tuple[object, Sequence[Prompt], object, object]: ...
