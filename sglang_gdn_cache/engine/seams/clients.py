"""The seams through which clients' caching fields come in and reports go out."""

from sglang_gdn_cache.engine.seams.points import named
from sglang_gdn_cache.engine.seams.seam import FIELD, Seam, Use

_ENTRY = "sglang.srt.entrypoints"
_FRONTEND = "sglang_gdn_cache.engine.frontend"
_EMBEDDING_SALT = (
    "Keeps embedding requests with different salts apart.",
    "Give an embedding request a cache_salt.",
)

_RENDERERS = {
    "anthropic.serving.AnthropicServing._convert_to_chat_completion_request": (
        "(self, anthropic_request)",
        "as_chat",
    ),
    "openai.serving_chat.OpenAIServingChat._convert_to_internal_request": (
        "(self, request, raw_request=)",
        "render_chat",
    ),
    "openai.serving_responses.OpenAIServingResponses._make_request": (
        "(self, request, prev_response, tokenizer, *, tool_adapter=)",
        "render_response",
    ),
}

CLIENT_SEAMS = (
    Seam(
        Use.WRAPPED,
        f"{_ENTRY}.http_server.ORJSONRoute.handle",
        "(self, scope, receive, send)",
        why="Writes the report into each API's reply, keeps a silent stream alive, and turns a "
        "refused stream into a 400.",
        upstream="Let a plugin add ASGI middleware.",
        points=named("handle_route"),
        hook=f"sglang_gdn_cache.engine.hooks.routes:handle",
    ),
    Seam(
        Use.WRAPPED,
        f"{_ENTRY}.http_server.ORJSONRequest.json",
        "(self)",
        why="Keeps the fields that SGLang's models drop, and edits a body before they refuse it.",
        upstream="Show the cache back end each body as it was sent.",
        points=named("read_body"),
        hook=f"sglang_gdn_cache.engine.hooks.routes:read_body",
    ),
    Seam(
        Use.WRAPPED,
        "sglang.srt.managers.tokenizer_manager.TokenizerManager.generate_request",
        "(self, obj, request=)",
        why="Refuses a prompt that would stop the scheduler, and applies salts, marks and keys.",
        upstream="Let the cache back end see a request before it is tokenized, and its outputs.",
        points=named("generate_request"),
        hook=f"sglang_gdn_cache.engine.hooks.generation:generate_request",
    ),
    *(
        Seam(
            Use.CALLED,
            f"{_ENTRY}.{target}",
            signature,
            why="Renders a body as its route does, to find a mark's depth.",
            upstream="Give each route a public way to tokenize a body.",
            points=named(point),
        )
        for target, (signature, point) in _RENDERERS.items()
    ),
    *(
        Seam(
            Use.WRITTEN,
            f"sglang.srt.managers.io_struct.GenerateReqInput.{name}",
            FIELD,
            why="Takes a request's marks, its prompt_cache_key, and a salt that its route drops.",
            upstream="Read these fields in every route.",
        )
        for name in ("sampling_params", "extra_key", "routed_dp_rank", "cache_salt")
    ),
    Seam(
        Use.WRITTEN,
        "sglang.srt.managers.io_struct.EmbeddingReqInput.sampling_params",
        FIELD,
        *_EMBEDDING_SALT,
    ),
    Seam(
        Use.WRAPPED,
        "sglang.srt.managers.scheduler.Scheduler._maybe_namespace_elastic_radix_cache",
        "(self, req)",
        *_EMBEDDING_SALT,
        hook=f"{_FRONTEND}.salts:separate",
    ),
    Seam(Use.WRITTEN, "sglang.srt.managers.req.Req.extra_key", FIELD, *_EMBEDDING_SALT),
)
