"""The table of seams. Tests hold it to the code, and start-up holds SGLang to it."""

from sglang_gdn_cache.engine.seams.clients import CLIENT_SEAMS
from sglang_gdn_cache.engine.seams.points import named
from sglang_gdn_cache.engine.seams.routing import ROUTING_SEAMS
from sglang_gdn_cache.engine.seams.seam import FIELD, Seam, Use
from sglang_gdn_cache.engine.seams.tiers import TIER_SEAMS

_SRT = "sglang.srt"
_ARGS = f"{_SRT}.server_args.ServerArgs"
_SCHEDULER = f"{_SRT}.managers.scheduler.Scheduler"
_BATCH = f"{_SRT}.managers.schedule_batch.ScheduleBatch"
_ADDER = f"{_SRT}.managers.scheduler_components.prefill_admission.PrefillAdder"
_STREAMER = f"{_SRT}.managers.scheduler_components.output_streamer.SchedulerOutputStreamer"
_TOKENIZER_MANAGER = f"{_SRT}.managers.tokenizer_manager.TokenizerManager"
_GDN = f"{_SRT}.layers.attention.linear.gdn_backend"
_CACHE = f"{_SRT}.mem_cache.unified_radix_cache.UnifiedRadixCache"
_REQUEST_TABLES = (
    f"{_SRT}.mem_cache.memory_pool.HybridReqToTokenPool",
    f"{_SRT}.mem_cache.kv.requests.RequestTable",
)


def _wrapped(
    target: str, signature: str, *, hook: str, why: str, upstream: str, points: str = ""
) -> Seam:
    hook, always = f"sglang_gdn_cache.engine.{hook}", target.startswith(_ARGS)
    return Seam(Use.WRAPPED, target, signature, why, upstream, named(points), hook, always)


def _members(
    use: Use, owner: str, members: dict[str, str], *, why: str, upstream: str, points: str = ""
) -> list[Seam]:
    return [
        Seam(use, f"{owner}.{name}", signature, why, upstream, named(points))
        for name, signature in members.items()
    ]


def _fields(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), FIELD)


_ASK_FOR_SLOTS = "Ask the cache back end for its slots per request."
_OWN_CHECKPOINTS = "Let the cache own its checkpoints."
_OWN_SLOTS = "Let the cache own a request's live slot."
_META_INFO = "Let the cache add to a request's meta_info."
_CHOOSE_VICTIMS = "Let a policy outside the tree core choose victims."
_DROP_BY_NAME = "Let the tree core drop the state of a named node."
_ANY_DEPTH = "Let a prefill take snapshots at any depths."
_SESSIONS = "A streaming session's turns run on the tree, and leave it no slot to hold."
_DECLINE_SESSIONS = "Let a cache decline to hand a request's memory to its session."
_SESSION_MEDIA = "Namespace a session's media as those of any other request."
_LIST_STATE = "Let a pool list every tensor of a slot."

_WRAPPED = (
    _wrapped(
        f"{_ARGS}.add_cli_args",
        "(parser)",
        hook="launch.flags:add_cli_args",
        why="Adds our flags to the launcher.",
        upstream="Let a cache back end add launch options.",
        points="enable_gdn_cache add_cli_args",
    ),
    _wrapped(
        f"{_ARGS}.from_cli_args",
        "(cls, args)",
        hook="launch.flags:from_cli_args",
        why="Reads our flags, which ServerArgs would drop.",
        upstream="Hand it the parsed arguments.",
        points="read_cli_args",
    ),
    _wrapped(
        f"{_SRT}.mem_cache.kv_cache_configurator.KVCacheConfigurator._calculate_mamba_ratio",
        "(self)",
        hook="hooks.sizing:in_place_of_stocks",
        why="Sizes separate pools by the slots that a request really holds.",
        upstream=_ASK_FOR_SLOTS,
        points="state_slots_per_request",
    ),
    _wrapped(
        f"{_SRT}.mem_cache.kv.state_policy.StateSlotStrategy.slots_per_request",
        "(self)",
        hook="hooks.sizing:in_place_of_stocks",
        why="The same for unified memory.",
        upstream=_ASK_FOR_SLOTS,
        points="state_slots_per_request",
    ),
    _wrapped(
        f"{_GDN}.GDNAttnBackend.forward_extend",
        "(self, layer, forward_batch, mixed_qkv, a, b, **kwargs)",
        hook="scheduler.snapshots:forward_extend",
        why="Saves each snapshot's conv window, before the conv overwrites the row's own.",
        upstream=_ANY_DEPTH,
    ),
    _wrapped(
        f"{_GDN}.GDNKernelDispatcher.extend",
        "(self, q, k, v, g, beta, *, ssm_states, cache_indices, query_start_loc, **kwargs)",
        hook="scheduler.snapshots:scan",
        why="Takes each snapshot from the scan's chunk state below it to its exact token.",
        upstream=_ANY_DEPTH,
    ),
    _wrapped(
        f"{_GDN}.GDNAttnBackend._fill_prefill_graph_metadata",
        "(self, *, meta, forward_batch, cache_indices)",
        hook="scheduler.snapshots:fill_graph",
        why="Tells a prefill graph's layers which snapshots to take.",
        upstream=_ANY_DEPTH,
    ),
    _wrapped(
        f"{_BATCH}._mamba_radix_cache_v2_req_prepare_for_extend",
        "(self, req)",
        hook="hooks.scheduler:no_tracking",
        why="Stock's snapshots go to standing tracking slots, which requests no longer hold.",
        upstream=_OWN_CHECKPOINTS,
        points="set_state_checkpoint_owner",
    ),
    _wrapped(
        f"{_SRT}.managers.req.Req.bind_multimodal_cache_namespace",
        "(self, *, cache_page_size=0)",
        hook="scheduler.sessions:bind_media_namespace",
        why="A session's turn with a new image hits the checkpoints of the turn before.",
        upstream=_SESSION_MEDIA,
    ),
    _wrapped(
        f"{_SCHEDULER}.get_prefill_adder_class",
        "(self)",
        hook="hooks.scheduler:prefill_adder_class",
        why="Admission pins the hit, cuts a prefill and holds back requests that share one.",
        upstream="Let the cache supply the prefill adder.",
        points="get_prefill_adder_class",
    ),
    _wrapped(
        f"{_SCHEDULER}.run_batch",
        "(self, batch, pp_proxy_tensors=)",
        hook="hooks.scheduler:run_batch",
        why="Reserve and restore come just before a launch, and freeze just after.",
        upstream="Give the cache the streams, and call it around each launch.",
        points="attach_streams before_launch after_launch",
    ),
    _wrapped(
        f"{_SCHEDULER}.process_batch_result",
        "(self, batch, result)",
        hook="hooks.scheduler:process_batch_result",
        why="A processed step ends its pins and publishes its decode saves.",
        upstream="Call the cache around each processed result.",
        points="before_result after_result",
    ),
    _wrapped(
        f"{_SCHEDULER}.get_output_streamer_class",
        "(self)",
        hook="hooks.report:streamer_class",
        why="Sends each request's report out with its first output.",
        upstream=_META_INFO,
        points="request_meta_info",
    ),
    _wrapped(
        f"{_TOKENIZER_MANAGER}.update_request_meta_info",
        "(self, meta_info, state, customized_info, index, finish_reason)",
        hook="hooks.report:add_to_meta_info",
        why="Puts the report in meta_info as an object, where SGLang would make it a list.",
        upstream=_META_INFO,
        points="request_meta_info",
    ),
    _wrapped(
        f"{_TOKENIZER_MANAGER}._validate_one_request",
        "(self, obj, input_ids, *, is_multimodal=False, token_type_ids=)",
        hook="frontend.hints:validate_request",
        why="Refuses a bad hint with a 400, once the prompt's length is known.",
        upstream="Let the cache back end validate a tokenized request.",
        points="validate_request",
    ),
)

_ON_STOCK_ONLY = (
    *_members(
        Use.WRITTEN,
        _ARGS,
        _fields("radix_cache_backend"),
        why="Our flag selects the back end.",
        upstream="Add the flag.",
        points="enable_gdn_cache",
    ),
    *_members(
        Use.REPLACED,
        f"{_SRT}.mem_cache.unified_cache.components.mamba.MambaComponent",
        {
            "prepare_for_caching_req": "(self, req, insert_params, token_ids_len, is_finished)",
            "cleanup_after_caching_req": "(self, req, is_finished, insert_result=, insert_params=)",
            "_free_mamba_value": "(self, mamba_value)",
        },
        why="Publishes a frozen slot, and sees it leave. A subclass would lose the Rust core.",
        upstream=_OWN_CHECKPOINTS,
        points="set_state_checkpoint_owner",
    ),
    *(
        seam
        for table in _REQUEST_TABLES
        for seam in _members(
            Use.WRITTEN,
            table,
            _fields("enable_mamba_extra_buffer"),
            why="Turned off, so that a new row takes no tracking slots.",
            upstream=_OWN_CHECKPOINTS,
            points="set_state_checkpoint_owner",
        )
    ),
    *_members(
        Use.CALLED,
        f"{_SRT}.managers.schedule_batch",
        {"_MambaRadixCacheV2TrackEntry": "(track_mask, track_position, track_seqlen)"},
        why="Says that a row takes none of stock's snapshots.",
        upstream=_OWN_CHECKPOINTS,
        points="set_state_checkpoint_owner",
    ),
    *_members(
        Use.OVERRIDDEN,
        _STREAMER,
        {
            "has_additional_customized_info": FIELD,
            "build_additional_customized_info": "(self, reqs)",
        },
        why="Carries the report out of the scheduler.",
        upstream=_META_INFO,
        points="request_meta_info",
    ),
    *_members(
        Use.OVERRIDDEN,
        _ADDER,
        {
            "add_one_req": "(self, req, has_chunked_req, truncation_align_size)",
            "budget_state": "(self)",
            "batch_is_full_after_rejection": "(self, req)",
            "_state_slots_for_req": "(self, req, *, include_host_hit=False)",
        },
        why="Admits a request with one slot, which may be that of its hit, or holds it back.",
        upstream="Ask the cache whether a request may enter, and at what cost in slots.",
        points=(
            "considers_queue screen_req on_admitted expects_free_slots "
            "takes_over_its_hit state_slots_needed"
        ),
    ),
    *_members(
        Use.OVERRIDDEN,
        _ADDER,
        {
            "add_chunked_req": "(self, req, truncation_align_size=)",
            "floor_chunked_tokens": "(self, trunc_len, remaining)",
            "_mamba_branch_cut": "(self, req, *, prefix_len, chunk_limit, cut_alignment)",
        },
        why="Ends a prefill chunk where a checkpoint is wanted.",
        upstream="Ask the cache where a chunk ends.",
        points="choose_cut chunk_length",
    ),
    *_members(
        Use.OVERRIDDEN,
        _CACHE,
        {
            "_apply_cache_action": "(self, action)",
            "_evict_device_leaf": "(self, node_id, tracker)",
            "_evict_components": "(self, request_by_type, tracker, *, demand=, satisfied=)",
        },
        why="Our policy follows frees, and evicts before SGLang's walk does.",
        upstream=_CHOOSE_VICTIMS,
        points="evict_first evict_leaf trims_paths_on_insert",
    ),
    *_members(
        Use.CALLED,
        _CACHE,
        {"_pool_available": "(self, component_type)"},
        why="Shows what an eviction still lacks.",
        upstream=_CHOOSE_VICTIMS,
        points="evict_first",
    ),
    *_members(
        Use.CALLED,
        f"{_SRT}.mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface",
        {
            "evict_excess_path_states": (
                "(self, tail_node_id, device_frees, host_frees, cache_actions)"
            )
        },
        why="With a cap of zero, the only way to drop an inner node's state.",
        upstream=_DROP_BY_NAME,
        points="trim_path",
    ),
    *_members(
        Use.WRITTEN,
        _BATCH,
        _fields("mamba_cow_src_indices mamba_cow_dst_indices mamba_clear_indices"),
        why="Our restore replaces SGLang's copy and clear. The second lists our snapshots' slots.",
        upstream=_OWN_SLOTS,
        points="skip_state_init declare_state_writes",
    ),
    *_members(
        Use.WRITTEN,
        _BATCH,
        _fields(
            "mamba_track_mask mamba_track_indices mamba_track_seqlens mamba_track_seqlens_cpu "
            "mamba_prefill_track_mask_cpu"
        ),
        why="Asks a prefill for a snapshot in a reserved slot.",
        upstream="A batch method that requests one snapshot.",
        points="track_states",
    ),
    *_members(
        Use.WRITTEN,
        f"{_SRT}.managers.req.ReqKvInfo",
        _fields("mamba_pool_idx mamba_cow_src_index mamba_needs_clear mamba_next_track_idx"),
        why="A request changes slots at a promotion, and the cache frees them.",
        upstream=_OWN_SLOTS,
        points="set_state_slot drop_state_source withdraw_tracking_slot",
    ),
    *(
        seam
        for table in _REQUEST_TABLES
        for seam in _members(
            Use.WRITTEN,
            table,
            _fields(
                "req_index_to_mamba_index_mapping req_index_to_mamba_ping_pong_track_buffer_mapping"
            ),
            why="Points a row at its new live slot, and offers a verify a slot for its snapshot.",
            upstream=_OWN_SLOTS,
            points="rebind_state_slots offer_tracking_slots",
        )
    ),
    *_members(
        Use.READ,
        f"{_SRT}.mem_cache.memory_pool.MambaPool",
        _fields("_slot_siblings"),
        why="Start-up refuses a slot that holds more than a restore copies.",
        upstream=_LIST_STATE,
        points="has_extra_slot_state",
    ),
    *_members(
        Use.READ,
        f"{_SRT}.mem_cache.kv.layout.state.StateView",
        _fields("extra_parts"),
        why="The same for unified memory.",
        upstream=_LIST_STATE,
        points="has_extra_slot_state",
    ),
    Seam(
        Use.READ,
        f"{_SRT}.plugins.hook_registry.HookRegistry._hooks",
        FIELD,
        why="Start-up refuses a plugin that replaces what we wrap.",
        upstream="Leave nothing to wrap.",
        points=tuple({point: None for seam in _WRAPPED for point in seam.points}),
    ),
)

# An override is listed even where its name is public: after a rename it would never be called.
_ON_BOTH_ROUTES = (
    *_members(
        Use.OVERRIDDEN,
        _CACHE,
        {
            "__init__": "(self, params)",
            "reset": "(self)",
            "match_prefix": "(self, params)",
            "checkpoint_into_tree": "(self, req, *, up_to, **kwargs)",
            "lease_checkpoint_state_slots": "(self, reqs)",
            "claim_kv_row": "(self, req)",
            "on_release": "(self, req, *, checkpointed)",
            "has_pinned_device_slots": FIELD,
            "lock": "(self, node_id, skip_lock_components=())",
        },
        why="The cache itself: matches, publishes, and locks a request's KV without its state.",
        upstream="Declare these stable for subclasses.",
    ),
    *_members(
        Use.OVERRIDDEN,
        _CACHE,
        {
            "inc_lock_ref": "(self, node_id, skip_lock_components=())",
            "dec_lock_ref": "(self, node_id, params, skip_swa=False)",
        },
        why="Our policy follows locks, which the tree core does not show.",
        upstream="Let the tree core say which nodes are locked.",
    ),
    *_members(
        Use.OVERRIDDEN,
        _CACHE,
        {
            "mamba_evictable_size": "(self, include_pinned=True)",
            "mamba_protected_size": "(self)",
            "sanity_check": "(self)",
        },
        why="Hides the standing locks that keep a path's other states when one is dropped.",
        upstream=_DROP_BY_NAME,
    ),
    *_members(
        Use.WRITTEN,
        _CACHE,
        _fields("session"),
        why=_SESSIONS,
        upstream=_DECLINE_SESSIONS,
    ),
    *_members(
        Use.OVERRIDDEN,
        f"{_SRT}.session.streaming_session.StreamingSession",
        {"take": "(self, req)", "try_cache_finished_req": "(self, req)"},
        why=_SESSIONS,
        upstream=_DECLINE_SESSIONS,
    ),
    *_members(
        Use.CALLED,
        _CACHE,
        {"_apply_eviction_result": "(self, result)"},
        why="Carries an eviction out.",
        upstream=_CHOOSE_VICTIMS,
    ),
    *_members(
        Use.WRITTEN,
        f"{_SRT}.managers.req.Req",
        _fields("lock"),
        why="Exchanged at admission for a lock on the KV alone.",
        upstream=_OWN_SLOTS,
    ),
    *_members(
        Use.WRITTEN,
        f"{_SRT}.managers.req.Req",
        _fields("inherits_session_context session"),
        why="Hidden while SGLang chooses the namespace for a session's media.",
        upstream=_SESSION_MEDIA,
    ),
    *_members(
        Use.READ,
        f"{_SRT}.managers.req.Req",
        _fields("_user_cache_salt"),
        why="A report may draw on other prompts only within a salt that the client sent.",
        upstream="Make the client's own salt public.",
    ),
    *_members(
        Use.WRITTEN,
        f"{_SRT}.mem_cache.base_prefix_cache.InsertParams",
        _fields("mamba_value allow_missing_mamba"),
        why="Offers an insert a frozen slot, or none.",
        upstream="Declare these stable for a checkpoint's owner.",
    ),
    *_members(
        Use.READ,
        _CACHE,
        _fields("_fenced_write_acks"),
        why="A restore waits for the write-back of a slot that it may have been handed.",
        upstream="Let the cache ask which transfers touch a slot.",
    ),
)

SEAMS = (*_WRAPPED, *_ON_STOCK_ONLY, *_ON_BOTH_ROUTES, *CLIENT_SEAMS, *TIER_SEAMS, *ROUTING_SEAMS)
