"""Each patch could be offered upstream alone. tests/live/test_patched.py serves the series."""

import subprocess
import sys

import pytest

from sglang_gdn_cache.engine.version import is_patched
from testbed.fork import SERIES, apply

pytestmark = pytest.mark.skipif(is_patched(), reason="the installed SGLang is patched already")


@pytest.mark.parametrize("patch", SERIES, ids=lambda patch: patch.name[:4])
def test_it_applies_alone_and_leaves_no_name_undefined(patch, tmp_path):
    changed = apply([patch], tmp_path, whole=False)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821"]
    found = subprocess.run([*command, *changed], capture_output=True, text=True)
    assert changed and found.returncode == 0, found.stdout
