"""A storage folder: private to its user, clear of half-written files, and never filling a disk."""

import contextlib
import logging
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

logger = logging.getLogger(__name__)

_TEMPORARY = re.compile(r"\.\w+\.tmp|.+\.bin\.tmp\.[0-9a-f.]+")
"""The names under which the `file` and `fast_file` back ends write, before they rename."""
_STORED = re.compile(r".+\.bin|namespace-\w+|lost\+found")
_WRITE_SECONDS = 1.0
_SPARED_SHARE = 0.05
_MOST_SPARED_BYTES = 10 << 30


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._is_low = False
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        others = [name for name in self.names() if not _STORED.fullmatch(name)]
        temporary = list(filter(_TEMPORARY.fullmatch, others))
        self._make_private(holds_only_a_store=len(temporary) == len(others))
        self._remove_leftovers(temporary)

    def names(self) -> Iterator[str]:
        with os.scandir(self.path) as entries:
            yield from (entry.name for entry in entries)

    def write(self, path: Path, parts: Sequence[memoryview]) -> None:
        """Create a file in this folder, whole or not at all, that only this user can read."""
        descriptor, temporary = tempfile.mkstemp(prefix=".", suffix=".tmp", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(parts)
            os.replace(temporary, path)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise

    def has_room(self, size: int) -> bool:
        """Whether a file of `size` bytes would leave the disk its spare bytes and inodes."""
        try:
            disk = os.statvfs(self.path)
        except OSError:
            return False
        spared = min(_SPARED_SHARE * disk.f_blocks * disk.f_frsize, _MOST_SPARED_BYTES)
        is_low = (
            disk.f_bavail * disk.f_frsize - size < spared
            or disk.f_favail < _SPARED_SHARE * disk.f_files
        )
        if is_low and not self._is_low:
            logger.warning(
                "GDN cache: the disk of %s is nearly full, so nothing is stored until it has room. "
                "Free some, or give the back end a max_size so that it evicts old files.",
                self.path,
            )
        self._is_low = is_low
        return not is_low

    def _make_private(self, holds_only_a_store: bool) -> None:
        """A folder that serves others too, such as /tmp, keeps its mode."""
        found = self.path.stat()
        if holds_only_a_store and found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX:
            with contextlib.suppress(OSError):  # As on a read-only mount.
                self.path.chmod(stat.S_IMODE(found.st_mode) & ~0o077)
        if self.path.stat().st_mode & 0o077:
            logger.warning(
                "GDN cache: other users can list %s, which is not this user's or holds other "
                "files too. New files in it are private, but their names are hashes of prompts. "
                "Give storage a folder of its own.",
                self.path,
            )

    def _remove_leftovers(self, temporary: Sequence[str]) -> None:
        if temporary:
            # Another server renames its file by then. If it is slower, it skips that one write.
            time.sleep(_WRITE_SECONDS)
        for name in temporary:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
