import math
import signal
import subprocess
import sys
import time

import psutil
import pytest

from sglang_gdn_cache.cli import demo, main
from sglang_gdn_cache.harness.traffic import Run

COMMAND = [sys.executable, "-m", "sglang_gdn_cache.cli", "demo"]


def results(stock_error=1e-5, our_error=2e-5, our_hits=11):
    return {
        "stock default": demo.Result({"Chats": Run(9, 0.25, 300, 50, [])}, 12, 4, stock_error),
        "ours": demo.Result({"Chats": Run(4, 0.75, 40, 90, [])}, 12, our_hits, our_error),
    }


def test_the_table_has_both_servers_side_by_side(capsys):
    assert demo.report(results()) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Chats: hit rate 25.0% 75.0%" in lines
    assert "Chats: median time to first token 300 ms 40 ms" in lines
    assert "Worst logprob difference from transformers 1.0e-05 2.0e-05" in lines


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"our_error": 0.003}, "ours: answers differ"),
        ({"our_error": math.nan}, "ours: answers differ"),
        ({"stock_error": 0.5}, "stock default: answers differ"),
        ({"our_hits": 0}, "None of our judged replies hit"),
    ],
)
def test_a_wrong_answer_or_no_hit_fails_the_demo(capsys, change, message):
    assert demo.report(results(**change)) == 1
    assert message in capsys.readouterr().err


def test_without_sglang_the_demo_says_how_to_install_it(capsys, monkeypatch):
    monkeypatch.setattr(demo.importlib.util, "find_spec", lambda name: name != "sglang")
    assert main(["demo"]) == 1
    assert "pip install --no-deps sglang==1.0.1" in capsys.readouterr().err


def test_the_command_line_starts_without_torch():
    check = "import sys, sglang_gdn_cache.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def descendants(process, until):
    """Every process that `process` starts, up to its end or the moment that `until` names."""
    seen, deadline = set(), time.monotonic() + 1200
    while process.poll() is None and not until(seen):
        assert time.monotonic() < deadline
        seen.update(process.children(recursive=True))
        time.sleep(0.2)
    return seen


def survivors(processes):
    alive = psutil.wait_procs(processes, timeout=10)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def running(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with psutil.Popen(COMMAND, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        yield process
        if process.poll() is None:
            process.terminate()
    assert not list(tmp_path.glob("gdn-cache-*"))


@pytest.mark.live
@pytest.mark.slow
def test_the_demo_passes_and_leaves_no_process(running):
    started = descendants(running, until=lambda _: False)
    assert running.wait() == 0
    assert "All servers give the answers of transformers" in running.stdout.read()
    assert started and not survivors(started)


@pytest.mark.live
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_no_process(running, number):
    # The server, and the workers that it starts.
    started = descendants(running, until=lambda seen: len(seen) >= 4)
    running.send_signal(number)
    assert running.wait(60) == 128 + number
    assert len(started) >= 4 and not survivors(started)
