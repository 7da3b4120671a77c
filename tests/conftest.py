"""The small model, its judge and one server that the live tests share.

To skip the server's start while developing, keep one running with the flags below and name
it in SGLANG_GDN_TEST_URL. The tests flush its cache.
"""

import os
from pathlib import Path

import pytest

from sglang_gdn_cache.harness.server import Server

# A judge's threads would spin on the cores that its server needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SERVER_FLAGS = (
    "--enable-gdn-cache",
    "--enable-metrics",
    *("--chunked-prefill-size", 2048),
    *("--max-mamba-cache-size", 40),
    *("--max-running-requests", 32),
    *("--reasoning-parser", "qwen3"),
    *("--tool-call-parser", "qwen3_coder"),
)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from sglang_gdn_cache.cpu.model import build_model

    return build_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def reference(model):
    from sglang_gdn_cache.harness.reference import Reference

    return Reference(model)


@pytest.fixture(scope="session")
def server(model):
    if url := os.environ.get("SGLANG_GDN_TEST_URL"):
        running = Server(model, log=Path(os.devnull))
        running.url = url.rstrip("/")
        yield running
    else:
        with Server(model, *SERVER_FLAGS) as started:
            yield started
