"""The seams of the host tier and storage. They are the same on both routes."""

from sglang_gdn_cache.engine.seams import tier_shapes  # noqa: F401 (adds to SHAPES)
from sglang_gdn_cache.engine.seams.seam import FIELD, Seam, Use

_CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_CORE = "mem_cache.unified_cache.unified_tree_core.UnifiedTreeCore"
_FILES = "mem_cache.hicache_storage.HiCacheFile"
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
        _FILES,
        "Gives each file its writer's identity, a format version and a checksum.",
        _NAME,
        __init__="(self, storage_config, file_path='/tmp/hicache')",
        batch_exists_v2="(self, keys, pool_transfers=, extra_info=)",
        _get_suffixed_key="(self, key)",
        _set_page="(self, key, value, pool_name=<PoolName.KV: 'kv'>)",
        _set_file="(self, suffixed, value)",
        _get_file="(self, suffixed, target_location)",
    ),
    Seam(
        Use.WRAPPED,
        "sglang.srt.managers.scheduler.Scheduler.record_weight_version_change",
        "(self, new_version)",
        why="Stops the use of storage from a weight update until the next flush.",
        upstream=_NAME,
        hook="sglang_gdn_cache.engine.scheduler.tiers.cache:weights_changed",
    ),
)
