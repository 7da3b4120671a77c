"""Opens the files in a folder or an archive, or one file, whatever its compression."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import zstandard
from tqdm import tqdm

from sglang_gdn_cache.replay import ReplayError

Member = tuple[str, io.BufferedReader]
"""A file's name for messages, and its content, which can be read until the next is asked for."""

_DAMAGE = (
    *(OSError, EOFError, lzma.LZMAError, zlib.error),
    *(zipfile.BadZipFile, tarfile.TarError, zstandard.ZstdError),
)
_BUFFER_BYTES = 1 << 20
_TAR_MAGIC = slice(257, 262)


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Raise a failure to read as a `ReplayError` that names the file."""
    try:
        yield
    except ReplayError as error:
        raise ReplayError(f"{name}: {error}") from error
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"damaged or cut short ({error})"
        raise ReplayError(f"{name}: {cause}") from error


def members(path: Path) -> Iterator[Member]:
    """Yield a folder's request dumps or else its JSON files, an archive's files, or `path`."""
    with blaming(path):
        files = [path]
        if path.is_dir():
            dumps = sorted(path.rglob("*.pkl*"))
            found = sorted(path.rglob("*"))
            files = dumps or [f for f in found if _is_trace(f.relative_to(path).as_posix())]
        if not files:
            raise ReplayError("the folder has no .pkl request dumps and no .json files in it")
        total = sum(file.stat().st_size for file in files)
    with tqdm(
        desc=path.name, total=total, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        for file in files:
            with blaming(file), file.open("rb") as raw:
                if raw.peek(4).startswith(b"PK\x03\x04"):
                    yield from _zipped(file, raw, bar)
                    continue
                stream = _decompressed(io.BufferedReader(_Metered(raw, bar), _BUFFER_BYTES))
                if stream.peek(_TAR_MAGIC.stop)[_TAR_MAGIC] == b"ustar":
                    yield from _tarred(file, stream)
                else:
                    yield str(file), stream


def _is_trace(name: str) -> bool:
    """Whether a file among others is a trace, and no README or a system's hidden file."""
    path = PurePosixPath(name.lower())
    is_hidden = any(part.startswith(".") or part == "__macosx" for part in path.parts)
    return not is_hidden and bool({".json", ".jsonl", ".pkl"} & {*path.suffixes})


def _zipped(path: Path, raw: io.BufferedReader, bar: tqdm) -> Iterator[Member]:
    with zipfile.ZipFile(raw) as archive:
        files = [each for each in archive.infolist() if not each.is_dir()]
        files = [each for each in files if not each.filename.startswith("__MACOSX/")]
        for member in files if len(files) == 1 else [f for f in files if _is_trace(f.filename)]:
            if member.flag_bits & 1:
                raise ReplayError("the zip archive has a password. Unpack it first.")
            with archive.open(member) as content:
                yield f"{path}: {member.filename!r}", _decompressed(content)
            bar.update(member.compress_size)


def _tarred(path: Path, stream: io.BufferedReader) -> Iterator[Member]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and _is_trace(member.name):
                yield f"{path}: {member.name!r}", _decompressed(archive.extractfile(member))
    # `tarfile` takes a stream that ends between two files for the end of the archive.
    while stream.read(_BUFFER_BYTES):
        pass


def _decompressed(file: Any) -> io.BufferedReader:
    magic = file.peek(6)
    if magic.startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    elif magic.startswith(b"\xfd7zXZ"):
        file = lzma.LZMAFile(file)  # noqa: SIM115
    elif magic.startswith(b"BZh"):
        file = bz2.BZ2File(file)
    elif magic.startswith(b"\x28\xb5\x2f\xfd"):
        file = _Zstandard(file)
    return io.BufferedReader(_Metered(file), _BUFFER_BYTES)


class _Metered(io.RawIOBase):
    """A stream that cannot seek, and counts its bytes on `bar`."""

    def __init__(self, file: Any, bar: tqdm | None = None) -> None:
        self._file, self._bar = file, bar

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = int(self._file.readinto(buffer))
        if self._bar is not None:
            self._bar.update(count)
        return count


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
