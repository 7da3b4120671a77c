"""The seams of the host tier, storage and weight updates. They are the same on both routes."""

from sglang_gdn_cache.engine.seams import tier_shapes  # noqa: F401 (adds to SHAPES)
from sglang_gdn_cache.engine.seams.seam import FIELD, Seam, Use

_CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_CORE = "mem_cache.unified_cache.unified_tree_core.UnifiedTreeCore"
_FILES = "mem_cache.hicache_storage.HiCacheFile"
_FAST_FILES = "mem_cache.storage.fast_file.fast_file_store.HiCacheFastFile"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_WEIGHTS = "sglang_gdn_cache.engine.hooks.weights"
_UPDATE = "Tell the cache whenever the weights may have changed."
_BY_NAME = "Let the tree core drop a named node or state from either tier."
_TELL = "Tell the cache's owner of each state that changes tier."
_MOVE = "A public call that moves a named node to the host."
_NAME = "Name stored pages by the weights that made them, and check them."
_RESULTS = "(self, node, tracker, device_frees, host_frees, cache_actions)"


def _group(use: Use, owner: str, why: str, upstream: str, **members: str) -> list[Seam]:
    return [
        Seam(use, f"sglang.srt.{owner}.{name}", signature, why, upstream)
        for name, signature in members.items()
    ]


def _fields(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), FIELD)


def _updates(hook: str, names: str) -> list[Seam]:
    why = "Drops what the old weights computed, whether or not SGLang flushes."
    targets = (f"sglang.srt.{_UPDATER}.{name}" for name in names.split())
    hook = f"{_WEIGHTS}:{hook}"
    return [
        Seam(Use.WRAPPED, each, "(self, recv_req)", why, _UPDATE, hook=hook) for each in targets
    ]


_SEALING = {
    "batch_exists_v2": "(self, keys, pool_transfers=, extra_info=)",
    "batch_set_v2": "(self, transfers, extra_info=)",
    "_get_suffixed_key": "(self, key)",
}
_SEALS = "Gives each file its writer's identity, a format version and a checksum."

TIER_SEAMS = (
    *_group(
        Use.WRITTEN,
        "mem_cache.cache_init_params.CacheInitParams",
        "With a host tier, chooses our subclass of the Python tree core.",
        _BY_NAME,
        tree_core_backend=FIELD,
    ),
    *_group(
        Use.OVERRIDDEN,
        _CORE,
        "Copies only when asked, a state without its KV too, and notes what leaves the host.",
        _TELL,
        reset="(self)",
        is_write_through_compatible="(self)",
        insert_host="(self, node_id, key, host_value, hash_value, *, rotation_base=)",
        _build_backup_spec="(self, node)",
        _update_evictable_leaf_sets="(self, node)",
        _evict_component_and_detach_lru=(
            "(self, node, comp, device_frees, host_frees, cache_actions, "
            "target=<EvictLayer.DEVICE: 1>, tracker=)"
        ),
    ),
    *_group(Use.WRITTEN, _CORE, "Held true, so no insert copies.", _TELL, is_write_back=FIELD),
    *_group(
        Use.CALLED,
        _CORE,
        "Drops the policy's victim, or a copy on the host.",
        _BY_NAME,
        node_by_id="(self, node_id)",
        _can_reclaim_full_host_duplicate="(self, node)",
        _release_full_host_duplicate=_RESULTS,
        _evict_host_leaf=_RESULTS,
        _delete_unbacked_device_leaf=_RESULTS,
    ),
    *_group(
        Use.READ,
        _CORE,
        "Shows what each tier holds.",
        _BY_NAME,
        **_fields("_node_arena components_by_type full_host_duplicates"),
        **_fields("evictable_device_leaves evictable_host_leaves"),
    ),
    *_group(
        Use.WRITTEN,
        "mem_cache.base_prefix_cache.InsertResult",
        "Keeps a fetched state whose KV is on the device.",
        "Fix this.",
        inserted_host_node=FIELD,
    ),
    *_group(
        Use.OVERRIDDEN,
        _CACHE,
        "The policy sees loads and fetches, and chooses what is stored and what leaves the host.",
        _TELL,
        init_hicache="(self, server_args, params)",
        evict_host="(self, num_tokens, component_type=<ComponentType.FULL: 0>)",
        is_backuped="(self, node_id)",
        flush_pending_backups="(self)",
        write_backup_storage="(self, node_id)",
        prefetch_from_storage=(
            "(self, request, last_host_node_id, new_input_tokens, last_hash=, prefix_keys=, "
            "matched_prefix_tokens=, extra_key=, cache_salt=, storage_hit_end=, *, kv_hints=, "
            "media_identity=MediaPrefixIdentity(boundaries=()), request_cache_salt=UNSET)"
        ),
        _handle_prefetch_result="(self, operation)",
        _drain_host_frees="(self, host_frees)",
        _commit_load_back="(self, node_id, device_indices, kv_xfer, comp_xfers)",
    ),
    *_group(
        Use.CALLED,
        _CACHE,
        "Copies a node to the host, and then frees it on the device.",
        _MOVE,
        writing_check="(self, write_back=False, finish_count=)",
        _execute_and_commit_kv_backup="(self, action, write_back=False)",
        _queue_write_through_backup="(self, action)",
        _can_fence_write_back_on_streams="(self)",
        _fence_write_back_on_streams="(self)",
        _demote="(self, node_id, tracker)",
    ),
    *_group(
        Use.READ,
        _CACHE,
        "Shows the host's room, and the transfers under way.",
        _MOVE,
        **_fields("host_pool_group prefetch_threshold ongoing_write_through ongoing_prefetch"),
    ),
    *_group(
        Use.WRITTEN,
        "mem_cache.kv.layout.state.StateView",
        "Divides the host between KV and states, under unified memory.",
        "Let the host's pools share one memory too.",
        host_capacity_bytes=FIELD,
    ),
    *_group(
        Use.OVERRIDDEN,
        _CACHE,
        "Refuses on a running server the storage that start-up refuses.",
        _NAME,
        attach_storage_backend=(
            "(self, storage_backend, storage_backend_extra_config_json=, served_model_name=, "
            "hicache_storage_prefetch_policy=, hicache_write_policy=)"
        ),
    ),
    *_group(
        Use.OVERRIDDEN,
        _FILES,
        _SEALS,
        _NAME,
        __init__="(self, storage_config, file_path='/tmp/hicache')",
        _set_file="(self, suffixed, value)",
        _get_file="(self, suffixed, target_location)",
        **_SEALING,
    ),
    *_group(
        Use.OVERRIDDEN,
        _FAST_FILES,
        _SEALS,
        _NAME,
        __init__="(self, storage_config, mem_pool_host=, file_path='/tmp/hicache')",
        _read_page_buffers="(self, key, buffers)",
        _write_page_buffers="(self, key, buffers)",
        **_SEALING,
    ),
    *_group(
        Use.OVERRIDDEN,
        "mem_cache.storage.mooncake_store.mooncake_store.MooncakeStore",
        "Gives each object its writer's identity, a format version and a checksum.",
        _NAME,
        __init__="(self, storage_config, mem_pool=)",
        _tag_keys="(self, keys)",
        _put_batch_zero_copy_impl=(
            "(self, key_strs, buffer_ptrs, buffer_sizes, group_ids=, session_ids=)"
        ),
        _get_batch_zero_copy_impl="(self, key_strs, buffer_ptrs, buffer_sizes)",
    ),
    Seam(
        Use.WRAPPED,
        "sglang.srt.managers.scheduler.Scheduler.init_weight_updater",
        "(self)",
        why="Gives storage the loaded weights, to name its files.",
        upstream=_NAME,
        hook=f"{_WEIGHTS}:loaded",
    ),
    *_updates("update", "update_weights_from_disk update_weights_from_ipc begin_weight_update"),
    *_updates("update_in_session", "update_weights_from_tensor update_weights_from_distributed"),
    *_updates("update_in_session", "plugin_weight_update end_weight_update"),
    *_updates("check", "check_weights"),
    *_group(Use.READ, _UPDATER, "Shows an update that is under way.", _UPDATE, _session=FIELD),
    *_group(
        Use.CALLED,
        _UPDATER,
        "Lists the target and its drafts, for the digest.",
        _NAME,
        _select_runners="(self, selector='all')",
    ),
    *_group(
        Use.WRITTEN,
        "managers.req.Req",
        "Keeps a request apart from the KV of earlier weights.",
        _UPDATE,
        extra_key=FIELD,
    ),
)
