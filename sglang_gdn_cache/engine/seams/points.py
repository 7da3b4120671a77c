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
        "evict_first": "(self, tracker, lacks)",
        "evict_leaf": "(self, node_id, tracker)",
        "trim_path": "(self, node_id)",
        "trims_paths_on_insert": "(self)",
    },
    "managers.scheduler_components.prefill_admission.PrefillAdder": {
        "considers_queue": "(self)",
        "screen_req": "(self, req, has_chunked_req)",
        "on_admitted": "(self, req)",
        "expects_free_slots": "(self)",
        "takes_over_its_hit": "(self, req)",
        "state_slots_needed": "(self, req, *, include_host_hit=False)",
        "choose_cut": "(self, req, *, prefix_len, chunk_limit, cut_alignment)",
        "chunk_length": "(self, req, length, remaining)",
    },
    "managers.req.ReqKvInfo": {
        "set_state_slot": "(self, slot)",
        "drop_state_source": "(self)",
        "withdraw_tracking_slot": "(self)",
    },
    "mem_cache.state_slot_columns.StateSlotColumns": {
        "rebind_state_slots": "(self, kvs, slots)",
        "offer_tracking_slots": "(self, kvs, slots, step)",
    },
    "managers.schedule_batch.ScheduleBatch": {
        "skip_state_init": "(self)",
        "declare_state_writes": "(self, slots)",
        "track_states": "(self, wanted)",
    },
    "mem_cache.memory_pool.MambaPool": {"has_extra_slot_state": "(self)"},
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
