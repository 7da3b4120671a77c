"""Copies of the installed SGLang with patches applied."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

SERIES = sorted((Path(__file__).parents[1] / "patches").glob("*.patch"))

_SPEC = importlib.util.find_spec("sglang")
assert _SPEC is not None and _SPEC.origin is not None
_INSTALLED = Path(_SPEC.origin).parent
_PACKAGE = "python/sglang"


def apply(patches: Sequence[Path], folder: Path, whole: bool = True) -> list[Path]:
    """Patch a copy in `folder`/python, and list what changed. Unless `whole`, it has no more."""

    def git(*arguments: str | Path) -> str:
        return subprocess.check_output(["git", *arguments], cwd=folder, text=True)

    # Inside some other repository, git would skip the paths without a word.
    git("init", "--quiet")
    lines = git("apply", "--numstat", *patches).splitlines()
    changed = sorted({folder / line.split("\t")[2] for line in lines})
    if whole:
        shutil.copytree(_INSTALLED, folder / _PACKAGE, copy_function=_link)
    for path in changed:
        if (source := _INSTALLED / path.relative_to(folder / _PACKAGE)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            shutil.copy(source, path)
    git("apply", "--whitespace=error", *patches)
    return changed


def _link(source: str, target: str) -> object:
    """A file keeps its time, so its bytecode stays valid."""
    with contextlib.suppress(OSError):
        return os.link(source, target)
    return shutil.copy2(source, target)
