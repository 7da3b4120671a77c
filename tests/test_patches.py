"""Each patch could be offered upstream alone. tests/live/test_patched.py serves the series."""

import re
import subprocess
import sys
from email import message_from_string, policy

import pytest
from hypothesis import given

from sglang_gdn_cache.engine import seams
from testbed.fork import SERIES, apply
from testbed.hash_seeds import in_a_process
from tests.races.scenarios import eventful, examples, play, scenarios

pytestmark = pytest.mark.skipif(seams.patched(), reason="the installed SGLang is patched already")
every_patch = pytest.mark.parametrize("patch", SERIES, ids=lambda patch: patch.name[:4])


def subject(patch):
    return message_from_string(patch.read_text(), policy=policy.default)["Subject"].split("] ")[1]


def prerequisites(patch):
    stated = re.findall(r"^Depends-on: (.*)", patch.read_text(), re.MULTILINE)
    return [next(other for other in SERIES if subject(other) == name) for name in stated]


def undefined(patches, folder):
    """The names that the patched files use, and SGLang's new modules that they import, in vain."""
    changed = apply(patches, folder, whole=False)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--quiet"]
    command += ["--select=F821", "--output-format=concise", *changed]
    found = subprocess.run(command, capture_output=True, text=True)
    imported = re.findall(
        r"from (sglang\.srt\.mem_cache\.extension\S*) import",
        "".join(path.read_text() for path in changed),
    )
    paths = [folder / "python" / module.replace(".", "/") for module in imported]
    lacking = [p for p in paths if {p / "__init__.py", p.with_suffix(".py")}.isdisjoint(changed)]
    return [*(found.stdout + found.stderr).splitlines(), *lacking]


@every_patch
def test_it_needs_at_most_the_one_patch_that_it_names(patch, tmp_path):
    needed = prerequisites(patch)
    assert needed in ([], SERIES[:1])
    assert undefined([*needed, patch], tmp_path) == []


def test_a_prerequisite_that_is_left_out_is_noticed(tmp_path):
    assert undefined(SERIES[2:3], tmp_path)


def test_only_the_flag_names_this_package():
    ours = re.compile(r"gdn.cache|gdn_checkpoints|\"gdn\"", re.IGNORECASE)
    naming = [p for p in SERIES if ours.search(p.read_text().partition("Subject:")[2])]
    assert list(map(subject, naming)) == ["Add --enable-gdn-cache"]


def device_calls(drawn):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return seams.patched(), [play(scenario).calls for scenario in drawn]


@pytest.mark.slow
def test_both_routes_make_the_same_device_calls(tmp_path):
    """So each backport does what its patch does. SGLang's preemption reads the clock."""
    drawn = [eventful(), eventful(speculative=True)]
    # The rig sizes unified memory without the patched configurator, so a live test has that.
    for kind in {}, {"speculative": True}:

        @examples(4)
        @given(scenarios(**kind).filter(lambda s: not s.flags["enable_priority_scheduling"]))
        def draw(scenario):
            drawn.append(scenario)

        draw()
    apply(SERIES, tmp_path)
    _, on_stock = in_a_process({}, device_calls, drawn)
    fork = {"PYTHONPATH": str(tmp_path / "python")}
    assert in_a_process(fork, device_calls, drawn) == (True, on_stock)
