"""What is written to storage and fetched from it, and why a fetch brought nothing."""

import logging
from collections.abc import Callable, Iterator

from sglang_gdn_cache.core.reasons import Loss, Reason, Tier
from sglang_gdn_cache.engine.scheduler.tiers.files import Files
from sglang_gdn_cache.engine.seams.shapes import Req
from sglang_gdn_cache.engine.seams.tier_shapes import Fetch, HostCache

logger = logging.getLogger(__name__)


class Storage:
    def __init__(self, cache: HostCache) -> None:
        self._cache = cache
        self.compute_identity: Callable[[], str] | None = None
        self._identity: str | None = None
        self._is_mixed = False
        """Whether the tree may hold states of earlier weights."""

    def weights_changed(self) -> None:
        self._identity, self._is_mixed = None, True

    def flushed(self) -> None:
        """The weights are read only once a request needs them: they may be released now."""
        self._identity, self._is_mixed = None, False

    def open(self) -> bool:
        """Whether storage may be used now. All ranks must ask alike."""
        if not self._cache.enable_storage or self._is_mixed:
            return False
        if (files := self._files) is not None:
            if self._identity is None:
                if self.compute_identity is None:
                    raise RuntimeError("Storage needs the model's weights, to name its files.")
                self._identity = self.compute_identity()
                logger.info("GDN cache: files in storage start with %s.", self._identity)
            files.identity = self._identity
        return True

    def fetching(self, req: Req, fetch: Fetch) -> None:
        vars(req).setdefault("gdn_fetches", []).append(fetch)

    def failure(self, req: Req, restored: int) -> Loss | None:
        """What the request's fetches found past `restored`, and could not bring."""
        fetches: list[Fetch] = vars(req).pop("gdn_fetches", [])
        losses = (loss for fetch in fetches for loss in self._findings(fetch))
        return next((loss for loss in losses if loss.depth > restored), None)

    @property
    def _files(self) -> Files | None:
        backend = self._cache.cache_controller.storage_backend
        return backend if isinstance(backend, Files) else None

    def _findings(self, fetch: Fetch) -> Iterator[Loss]:
        files, pages = self._files, fetch.all_hash_values or []
        if fetch.storage_hit_count >= self._cache.prefetch_threshold:
            damaged = files is not None and not set(files.damaged.copy()).isdisjoint(pages)
            reason = Reason.STORAGE_DAMAGED if damaged else Reason.NOT_LOADED
            yield Loss(fetch.storage_start + fetch.storage_hit_count, reason, Tier.STORAGE)
        if files is not None and (foreign := set(files.foreign.copy()).intersection(pages)):
            tokens = (max(map(pages.index, foreign)) + 1) * self._cache.page_size
            yield Loss(fetch.storage_start + tokens, Reason.STORAGE_MISMATCH, Tier.STORAGE)
