"""What the back ends on files add to SGLang's: the writer's identity, and a checksum.

A file's name starts with its writer's identity. It holds a header and then one page of KV or one
state. Beside each state is a *sign*, which any server can find, and which names the first writer.
"""

import contextlib
import struct
import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheFile,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from typing_extensions import override

from sglang_gdn_cache.core import Reason
from sglang_gdn_cache.engine.scheduler.tiers.folder import Folder
from sglang_gdn_cache.engine.seams import uses

FORMAT = 1
_MAGIC = b"GDNCACHE"
HEADER = struct.Struct("<8sII")
"""The magic, the format, and the CRC-32 of the file's name and its data."""
STATE = f".{PoolName.MAMBA}"
_SIGN = "sign2-"
FINDINGS = 1024

Parts = Sequence[memoryview]


class SealedStore(HiCacheFile):
    """A back end reads through `read_checked` and writes what `seal` returns.

    These methods run on SGLang's storage threads. Pages are named by their prefix's hash.
    """

    identity = ""

    def open_folder(self, storage_config: HiCacheStorageConfig) -> None:
        self.folder = Folder(self.file_path)
        self.has_old_files = any(map(self.is_old_state_file, self.folder.names()))
        """Whether the folder holds states from before the identity could be trusted."""
        self.suffixes = (
            self.tp_config_suffix,
            *[self.config_suffix] * storage_config.is_storage_writer,
        )
        """The endings of the names that this rank writes."""
        self.damaged: deque[str] = deque(maxlen=FINDINGS)
        """The latest pages whose files were cut short or altered."""
        self.foreign: deque[tuple[str, Reason]] = deque(maxlen=FINDINGS)
        """The latest pages at which only another identity had a state."""

    @abstractmethod
    def old_state_file(self, name: str) -> str:
        """The file that an old store has if it holds the state that SGLang calls `name`."""

    @abstractmethod
    def is_old_state_file(self, file_name: str) -> bool:
        """Whether `file_name` is the `old_state_file` of some state."""

    @abstractmethod
    def old_prefix(self, old_identity: Callable[[], str]) -> str:
        """What an old store put before SGLang's names. Its files have a header if this is any."""

    @override
    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        """Look pages up, and note a deeper state that only another identity has stored."""
        found = super().batch_exists_v2(
            list(takewhile(self.exists, keys)), pool_transfers, extra_info
        )
        for page in reversed(keys[found.kv_hit_pages :]):
            if (reason := self._why_foreign(page)) and not self.exists(page + STATE):
                self.foreign.append((page, reason))
                break
        return found

    @override
    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        """Store states, and put a sign beside each."""
        stored = super().batch_set_v2(transfers, extra_info)
        for transfer in transfers:
            if transfer.name == PoolName.MAMBA:
                for page, is_stored in zip(
                    transfer.keys or (), stored[transfer.name], strict=False
                ):
                    if is_stored:
                        self.sign(page)
        return stored

    def sign(self, page: str) -> None:
        self.set(_SIGN + page + STATE, self._own_sign())

    def read_checked(self, name: str, data: Parts, read: Callable[[Parts], bool]) -> bool:
        """Have `read` fill `data` from a file. If that is damaged, delete it and return False."""
        header, existed = memoryview(bytearray(HEADER.size)), self.path_of(name).exists()
        if read([header, *data]):
            if header == header_of(name, data):
                return True
        elif not existed:
            return False
        self.damaged.append(page_of(name.partition("-")[2]))
        self.discard(name)  # A file that exists is never written again.
        return False

    @uses(HiCacheFile, "_evictor")
    def seal(self, name: str, data: Parts) -> Parts | None:
        """The contents of a file, or None if the disk is too full for a new one."""
        if (
            self._evictor.min_free_bytes  # The operator's floor, which SGLang keeps by evicting.
            or self.path_of(name).exists()
            or self.folder.has_room(sum(part.nbytes for part in data))
        ):
            return [header_of(name, data), *data]
        return None

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self.path_of(name).unlink()
        self._evictor.abort(name)
        if self.metadata_cache is not None:
            self.metadata_cache.remove(name)

    def path_of(self, name: str) -> Path:
        return self.folder.path / f"{name}.bin"

    @override
    def _get_suffixed_key(self, key: str) -> str:
        """Begin the name of each file but a sign with its writer's identity."""
        name = super()._get_suffixed_key(key)
        return name if key.startswith(_SIGN) else f"{self.identity}-{name}"

    def _why_foreign(self, page: str) -> Reason | None:
        """Why a state that another writer has stored at `page` is of no use, if there is one."""
        if self.has_old_files:
            old = self.old_state_file(super()._get_suffixed_key(page + STATE))
            if self.path_of(old).exists():
                return Reason.STORAGE_UNADOPTED
        if self.exists(sign := _SIGN + page + STATE):
            writer = torch.empty_like(own := self._own_sign())
            if self.get(sign, writer) is not None and not writer.equal(own):
                return Reason.STORAGE_MISMATCH
        return None

    def _own_sign(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.identity.encode()), dtype=torch.uint8)


def header_of(name: str, data: Parts) -> memoryview:
    checksum = zlib.crc32(name.encode())
    for part in data:
        checksum = zlib.crc32(part, checksum)
    return memoryview(HEADER.pack(_MAGIC, FORMAT, checksum))


def page_of(name: str) -> str:
    """The page's hash in one of SGLang's names."""
    return name.partition("_")[0].removesuffix(STATE)
