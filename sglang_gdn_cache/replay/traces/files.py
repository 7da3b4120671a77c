"""Opens a trace file, whatever its compression or format, by its first bytes."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import zstandard
from tqdm import tqdm

from sglang_gdn_cache.replay import LFS_ADVICE, LFS_POINTER, ReplayError
from sglang_gdn_cache.replay.traces import blocks, dumps, mooncake
from sglang_gdn_cache.replay.traces.trace import MAX_REQUESTS, Request

_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, zstandard.ZstdError)
_PICKLE = b"\x80"


def read_trace(
    path: Path, block_size: int = 512, keep_replies: bool = True, time_unit: str = "ms"
) -> list[Request]:
    """Read a Mooncake file, a request dump of SGLang's, or a folder of such dumps."""
    try:
        files = sorted(path.rglob("*.pkl*")) if path.is_dir() else [path]
    except OSError as error:
        raise ReplayError(f"{path}: {error.strerror}") from error
    if not files:
        raise ReplayError(f"{path} is a folder with no .pkl request dumps in it.")
    served: list[dumps.Served] = []
    trace: list[Request] = []
    for file in files:
        try:
            with _open(file) as stream:
                if stream.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                    raise ReplayError(LFS_ADVICE)
                if path.is_dir() or stream.peek(1).startswith(_PICKLE):
                    served += dumps.read(stream)
                else:
                    records = mooncake.read(stream, block_size, mooncake.TIME_UNITS[time_unit])
                    trace = blocks.link(records, block_size, keep_replies)
        except ReplayError as error:
            raise ReplayError(f"{file}: {error}") from error
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or f"damaged or cut short ({error})"
            raise ReplayError(f"{file}: {cause}") from error
        if len(served) > MAX_REQUESTS:
            raise ReplayError(f"{path} has over {MAX_REQUESTS:,} requests. Replay a part of it.")
    trace = trace or dumps.link(served)
    if not trace:
        raise ReplayError(f"{path} has no requests.")
    return [replace(request, seconds=request.seconds - trace[0].seconds) for request in trace]


class _Metered(io.RawIOBase):
    def __init__(self, file: Any, bar: tqdm) -> None:
        self._file, self._bar = file, bar

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = int(self._file.readinto(buffer))
        self._bar.update(count)
        return count


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        size, magic = path.stat().st_size, file.peek(6)
        if magic.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            member = _only_member(archive)
            file, size = stack.enter_context(archive.open(member)), member.file_size
        bar = tqdm(desc=path.name, total=size, unit="B", unit_scale=True, leave=False, disable=None)
        stream: Any = _Metered(file, stack.enter_context(bar))
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=io.BufferedReader(stream))
        elif magic.startswith(b"\xfd7zXZ"):
            stream = lzma.LZMAFile(stream)  # noqa: SIM115
        elif magic.startswith(b"BZh"):
            stream = bz2.BZ2File(stream)
        elif magic.startswith(b"\x28\xb5\x2f\xfd"):
            stream = _Zstandard(stream)
        yield stack.enter_context(io.BufferedReader(stream, 1 << 20))


class _Zstandard(io.RawIOBase):
    """A zstd reader that, unlike the library's own, notices a file that ends inside a frame."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            data = self._frame.unused_data if self._frame and between_frames else b""
            # Small reads, since nothing else bounds what one of them expands to.
            if not (data := data or self._file.read(1024)):
                if between_frames:
                    return 0
                raise EOFError("the file ends inside a frame")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX/")
    ]
    if len(members) != 1 or members[0].flag_bits & 1:
        raise ReplayError("a zip archive must hold one file, with no password. Unpack it first.")
    return members[0]
