"""SGLang's file back end, with files that say who wrote them and show any damage.

A file's name starts with its writer's identity. It holds a header and then one page of KV or one
state. Beside each state is a *sign*, which any server can find, and which names the first writer.
"""

import contextlib
import dataclasses
import logging
import struct
import zlib
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.mem_cache.storage import StorageBackendFactory

from sglang_gdn_cache.engine.seams.tier_shapes import Found

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.seams.tier_shapes import FileBackend as HiCacheFile
else:
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile

FORMAT = 1
_MAGIC = b"GDNCACHE"
_HEADER = struct.Struct("<8sII")
"""The magic, the format, and the CRC-32 of the file's name and its data."""
_STATE = f".{PoolName.MAMBA}"
_FINDINGS = 1024


class Files(HiCacheFile):
    """Its methods run on SGLang's storage threads. Pages are named by their prefix's hash."""

    def __init__(self, storage_config: HiCacheStorageConfig) -> None:
        # The identity stands for the model and the number of ranks, so that signs are shared.
        super().__init__(dataclasses.replace(storage_config, model_name="gdn", tp_size=1))
        self.identity = ""
        self.damaged: deque[str] = deque(maxlen=_FINDINGS)
        """The latest pages whose files were cut short or altered."""
        self.foreign: deque[str] = deque(maxlen=_FINDINGS)
        """The latest pages at which only another identity had a state."""

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: object = None, extra_info: object = None
    ) -> Found:
        found = super().batch_exists_v2(
            list(takewhile(self.exists, keys)), pool_transfers, extra_info
        )
        if page := next(filter(self._is_foreign, reversed(keys[found.kv_hit_pages :])), None):
            self.foreign.append(page)
        return found

    def _set_page(self, key: str, value: torch.Tensor, pool_name: str = PoolName.KV) -> bool:
        stored = super()._set_page(key, value, pool_name)
        if stored and key.endswith(_STATE):
            self._set_file(
                self._sign_of(key.removesuffix(_STATE)), _as_tensor(self.identity.encode())
            )
        return stored

    def _get_suffixed_key(self, key: str) -> str:
        return f"{self.identity}-{super()._get_suffixed_key(key)}"

    def _set_file(self, suffixed: str, value: torch.Tensor) -> bool:
        data = value.contiguous().view(-1).view(torch.uint8)
        return super()._set_file(suffixed, torch.cat([_header(suffixed, data), data]))

    def _get_file(self, suffixed: str, target_location: torch.Tensor) -> torch.Tensor | None:
        whole = torch.empty(_HEADER.size + target_location.nbytes, dtype=torch.uint8)
        header, data = whole[: _HEADER.size], whole[_HEADER.size :]
        if super()._get_file(suffixed, whole) is not None and header.equal(_header(suffixed, data)):
            target_location.view(-1).view(torch.uint8).copy_(data)
            return target_location
        if self._path(suffixed).exists():
            self.damaged.append(suffixed.partition("-")[2].partition("_")[0].removesuffix(_STATE))
            self._discard(suffixed)
        return None

    def _is_foreign(self, page: str) -> bool:
        if not self._file_exists(sign := self._sign_of(page)):
            return False
        own = _as_tensor(self.identity.encode())
        writer = self._get_file(sign, torch.empty_like(own))
        return writer is not None and not writer.equal(own) and not self.exists(page + _STATE)

    def _discard(self, suffixed: str) -> None:
        """A file that exists is never written again."""
        with contextlib.suppress(OSError):
            self._path(suffixed).unlink()
        self._evictor.abort(suffixed)
        if self.metadata_cache is not None:
            self.metadata_cache.remove(suffixed)

    def _sign_of(self, page: str) -> str:
        return f"sign-{super()._get_suffixed_key(page + _STATE)}"

    def _path(self, suffixed: str) -> Path:
        return Path(self.file_path, f"{suffixed}.bin")


def install() -> None:
    """Have `--hicache-storage-backend file` build this class, at start-up or later."""
    logger, no_warning = logging.getLogger(StorageBackendFactory.__module__), logging.Filter("none")
    logger.addFilter(no_warning)  # That the name is taken.
    StorageBackendFactory.register_backend("file", __name__, Files.__name__)
    logger.removeFilter(no_warning)


def _header(name: str, data: torch.Tensor) -> torch.Tensor:
    checksum = zlib.crc32(data.numpy().data, zlib.crc32(name.encode()))
    return _as_tensor(_HEADER.pack(_MAGIC, FORMAT, checksum))


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
