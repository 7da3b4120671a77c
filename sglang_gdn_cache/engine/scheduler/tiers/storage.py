"""What is written to storage and fetched from it, and why a fetch brought nothing."""

import logging
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import PrefetchOperation
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.core import Loss, Reason, Tier
from sglang_gdn_cache.engine.launch.settings import flag_of
from sglang_gdn_cache.engine.scheduler.tiers.adoption import adopt
from sglang_gdn_cache.engine.scheduler.tiers.files import FastFiles, Files
from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity
from sglang_gdn_cache.engine.scheduler.tiers.mooncake import MooncakeObjects
from sglang_gdn_cache.engine.scheduler.tiers.sealed import SealedStore

logger = logging.getLogger(__name__)

_BACKENDS = {"file": Files, "fast_file": FastFiles, "mooncake": MooncakeObjects}


def install_backends() -> None:
    """Have `--hicache-storage-backend` build our classes, at start-up or later."""
    theirs, no_warning = logging.getLogger(StorageBackendFactory.__module__), logging.Filter("none")
    theirs.addFilter(no_warning)  # That the names are taken.
    for name, backend in _BACKENDS.items():
        StorageBackendFactory.register_backend(name, backend.__module__, backend.__name__)
    theirs.removeFilter(no_warning)


class Storage:
    identity: Identity
    """Set by `start`."""

    def __init__(self, cache: UnifiedRadixCache) -> None:
        self._cache = cache
        self._digest: str | None = None
        self._fetches: WeakKeyDictionary[Req, list[PrefetchOperation]] = WeakKeyDictionary()
        self.is_mixed = False
        """Whether the tree may hold states of earlier weights."""

    def start(self, identity: Identity, adopts: bool) -> None:
        """Take the identity of the loaded weights. Only these may adopt an old store."""
        self.identity = identity
        if not self._cache.enable_storage or not isinstance(self._store, SealedStore):
            return
        if adopts and self.open():
            adopt(self._store, identity)
        elif self._store.has_old_files:
            logger.warning(
                "GDN cache: %s holds files of an earlier release, which could not tell all weights "
                "apart. They are left alone and not used. If this server's weights, adapters and "
                "settings wrote them, start once with %s.",
                self._store.folder.path,
                flag_of("adopt_store"),
            )

    def weights_changed(self) -> None:
        """Close storage until the next flush. Writes in flight keep the old weights' identity."""
        self.is_mixed = True

    def flushed(self) -> None:
        """Forget the identity until it is next needed, since the weights may be released now."""
        self._digest, self.is_mixed = None, False

    def open(self) -> bool:
        """Compute the identity if need be. False if storage is closed. All ranks must call this."""
        if not self._cache.enable_storage or self.is_mixed or not self.identity.is_settled:
            return False
        if self._digest is None:
            self._digest = self.identity.compute()
            logger.info("GDN cache: names in storage carry the identity %s.", self._digest)
        self._store.identity = self._digest
        return True

    def fetching(self, req: Req, fetch: PrefetchOperation) -> None:
        self._fetches.setdefault(req, []).append(fetch)

    def failure(self, req: Req, restored: int) -> Loss | None:
        """What the request's fetches found past `restored`, and could not bring."""
        fetches = self._fetches.pop(req, [])
        losses = (loss for fetch in fetches for loss in self._findings(fetch))
        return next((loss for loss in losses if loss.depth > restored), None)

    @property
    def _store(self) -> SealedStore | MooncakeObjects:
        backend = self._cache.cache_controller and self._cache.cache_controller.storage_backend
        if not isinstance(backend, SealedStore | MooncakeObjects):
            raise RuntimeError(f"{type(backend).__name__} cannot check the states that it stores.")
        return backend

    def _findings(self, fetch: PrefetchOperation) -> Iterator[Loss]:
        store, pages = self._store, fetch.all_hash_values or []
        if fetch.storage_hit_count >= self._cache.prefetch_threshold:
            damaged = not set(store.damaged.copy()).isdisjoint(pages)
            reason = Reason.STORAGE_DAMAGED if damaged else Reason.NOT_LOADED
            yield Loss(fetch.storage_start + fetch.storage_hit_count, reason, Tier.STORAGE)
        foreign = dict(store.foreign.copy()) if isinstance(store, SealedStore) else {}
        if found := foreign.keys() & pages:
            last = max(map(pages.index, found))
            depth = fetch.storage_start + (last + 1) * self._cache.page_size
            yield Loss(depth, foreign[pages[last]], Tier.STORAGE)
