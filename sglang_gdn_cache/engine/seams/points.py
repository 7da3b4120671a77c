"""What patches/ adds to SGLang, with its signatures."""

from sglang_gdn_cache.engine.seams.seam import FIELD

EXTENSION_MODULE = "sglang.srt.mem_cache.extension"

_BY_CLASS = {
    "server_args.ServerArgs": {"enable_gdn_cache": FIELD},
    "mem_cache.extension.RadixCacheExtension": {
        "add_cli_args": "(self, parser)",
        "read_cli_args": "(self, args)",
    },
    "mem_cache.extension.state_sizing.StateSizing": {"state_slots_per_request": "(self)"},
    "mem_cache.extension.state_snapshots.StateSnapshots": {
        "exact_state_snapshots": FIELD,
        "before_prefill_conv": "(self, backend, layer, forward_batch, mixed_qkv)",
        "prefill_scan": "(self, extend, **kwargs)",
    },
    "mem_cache.extension.requests.RequestHooks": {
        "generate_request": "(self, generate, manager, obj, request)",
        "validate_request": "(self, obj, input_ids)",
    },
    "mem_cache.extension.routes.RouteHooks": {
        "handle_route": "(self, handle, route, scope, receive, send)",
        "read_body": "(self, request, body)",
    },
    "entrypoints.anthropic.serving.AnthropicServing": {"as_chat": "(self, request)"},
    "entrypoints.openai.serving_chat.OpenAIServingChat": {"render_chat": "(self, request)"},
    "entrypoints.openai.serving_responses.OpenAIServingResponses": {
        "render_response": "(self, request)"
    },
    "mem_cache.base_prefix_cache.BasePrefixCache": {
        "get_prefill_adder_class": "(self)",
        "attach_streams": "(self, schedule_stream, forward_stream)",
        "before_launch": "(self, batch)",
        "after_launch": "(self, batch)",
        "before_result": "(self, batch)",
        "after_result": "(self, batch)",
        "request_meta_info": "(self, req)",
    },
    "mem_cache.unified_radix_cache.UnifiedRadixCache": {
        "set_state_checkpoint_owner": "(self, owner)",
    },
}

POINTS = {
    f"sglang.srt.{owner}.{name}": signature
    for owner, members in _BY_CLASS.items()
    for name, signature in members.items()
}


def named(names: str) -> tuple[str, ...]:
    """The points whose last parts are the words of `names`."""
    by_name = {point.rpartition(".")[2]: point for point in POINTS}
    return tuple(by_name[name] for name in names.split())
