"""SGLang's `file` and `fast_file` back ends, with sealed files."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.storage.fast_file.fast_file_store import HiCacheFastFile
from typing_extensions import override

from sglang_gdn_cache.engine.scheduler.tiers.folder import Folder
from sglang_gdn_cache.engine.scheduler.tiers.sealed import STATE, Parts, SealedStore

logger = logging.getLogger(__name__)

_OLD_SIGN = "sign-"
_UNSEALED_STATE = re.compile(rf"[0-9a-f]+{re.escape(STATE)}_.*\.bin")


class Files(SealedStore):
    """The `file` back end, with our I/O: SGLang's takes one buffer, and leaves files readable."""

    def __init__(self, storage_config: HiCacheStorageConfig) -> None:
        # The identity stands for the model and the number of ranks, so that signs are shared.
        super().__init__(dataclasses.replace(storage_config, model_name="gdn", tp_size=1))
        self.open_folder(storage_config)

    def old_state_file(self, name: str) -> str:
        return _OLD_SIGN + name

    def is_old_state_file(self, file_name: str) -> bool:
        return file_name.startswith(_OLD_SIGN)

    def old_prefix(self, old_identity: Callable[[], str]) -> str:
        return f"{old_identity()}-"

    @override
    def _get_file(self, suffixed: str, target_location: torch.Tensor) -> torch.Tensor | None:
        """Read a file and check its header."""
        read = functools.partial(self._read, suffixed)
        if not self.read_checked(suffixed, [_bytes_of(target_location)], read):
            self.discard(suffixed)  # SGLang may still list a file that another server has evicted.
            return None
        self._evictor.touch(suffixed, str(self.path_of(suffixed)))
        return target_location

    @override
    def _set_file(self, suffixed: str, value: torch.Tensor) -> bool:
        """Write a private file, with a format version and a checksum in its header."""
        path = self.path_of(suffixed)
        if path.exists():
            self._evictor.touch(suffixed, str(path))
            return True
        parts = self.seal(suffixed, [_bytes_of(value.contiguous())])
        if parts is None or not self._evictor.reserve(suffixed, sum(map(len, parts))):
            return False
        try:
            self.folder.write(path, parts)
        except OSError as error:
            logger.error("GDN cache: %s was not stored: %s", path, error)
            self._evictor.abort(suffixed)
            return False
        self._evictor.commit(suffixed)
        return True

    def _read(self, name: str, parts: Parts) -> bool:
        try:
            with self.path_of(name).open("rb") as file:
                return all(file.readinto(part) == len(part) for part in parts) and not file.read(1)
        except OSError:
            return False


class FastFiles(SealedStore, HiCacheFastFile):
    """The `fast_file` back end. The header is one more buffer of its I/O, so no page is copied."""

    def __init__(self, storage_config: HiCacheStorageConfig, mem_pool_host: HostKVCache) -> None:
        HiCacheFastFile.__init__(self, storage_config, mem_pool_host)
        Folder(self.storage_root)
        self.open_folder(storage_config)

    def old_state_file(self, name: str) -> str:
        return name

    def is_old_state_file(self, file_name: str) -> bool:
        return _UNSEALED_STATE.fullmatch(file_name) is not None

    def old_prefix(self, old_identity: Callable[[], str]) -> str:
        return ""

    @override
    def _read_page_buffers(self, key: str, buffers: Parts) -> bool:
        """Read a page and check its header."""
        read = functools.partial(super()._read_page_buffers, key)
        return self.read_checked(self._get_suffixed_key(key), buffers, read)

    @override
    def _write_page_buffers(self, key: str, buffers: Parts) -> tuple[bool, int]:
        """Write a page, with a format version and a checksum in its header."""
        parts = self.seal(self._get_suffixed_key(key), buffers)
        return (False, 0) if parts is None else super()._write_page_buffers(key, list(parts))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
