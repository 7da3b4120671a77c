"""The sizes that the flag alone chooses, beside stock's and the replay's for the same memory."""

import re
from unittest import mock

import pytest

from sglang_gdn_cache.cpu import budget
from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.server import Server, has_gpu
from sglang_gdn_cache.replay.geometry import load_geometry
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.search.contestants import CONTESTANTS
from sglang_gdn_cache.replay.simulation import run
from sglang_gdn_cache.replay.traces.trace import Request

pytestmark = [pytest.mark.live, pytest.mark.skipif(has_gpu(), reason="sizes the CPU's pools")]

POOL_MB = 64
DRAFT = "--speculative-algorithm", "NEXTN", "--speculative-num-steps", 3
DRAFT += "--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4


def served(model, *flags):
    """The tokens of KV and the running requests that SGLang logs, and the log."""
    with Server(model, *flags, env={budget.VARIABLE: str(POOL_MB)}) as server:
        log = server.log.read_text()
    found = re.search(r"max_total_num_tokens=(\d+).*max_running_requests=(\d+)", log)
    return int(found[1]), int(found[2]), log


def replayed(model, name, drafts):
    setup, built, build = Setup(load_geometry(str(model)), drafts=drafts), [], run._build_cache
    with mock.patch.object(run, "_build_cache", lambda *a: built.append(a[0]) or build(*a)):
        run.replay([Request(0, 10, 1)] * 200, setup, POOL_MB << 20, CONTESTANTS[name])
    return built[0].allocator.size, built[0].max_running


@pytest.mark.parametrize("drafts", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_the_flag_alone_has_more_kv_than_stock_and_runs_as_many_requests(drafts, tmp_path):
    model, flags = build_model(tmp_path, "qwen3_5_mtp"), DRAFT if drafts else ()
    *stock, _ = served(model, *flags)
    *ours, log = served(model, *flags, "--enable-gdn-cache")
    assert ours[0] > 1.3 * stock[0] and ours[1] >= stock[1]
    assert f"up to {ours[1]} can run, against stock's {stock[1]}" in log
    assert replayed(model, "stock", drafts) == pytest.approx(stock, rel=0.01)
    assert replayed(model, "gdn", drafts) == pytest.approx(ours, rel=0.01)
