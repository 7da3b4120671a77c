"""A small pool with large pages, mixed chunks and forced retractions."""

import contextlib

import pytest

from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE
from testbed.probes import mixed_steps
from testbed.soak import Config, soak
from tests.live import faults

pytestmark = pytest.mark.live

CONFIG = Config(page=64, mixed=True, overlap=True)


@pytest.fixture(scope="module")
def tight(model, tmp_path_factory):
    with CONFIG.server(model, tmp_path_factory.mktemp("soak")) as server:
        yield server


def test_a_short_soak_finds_nothing_wrong(tight, reference):
    report = soak(tight, CONFIG, reference, replies=200)
    assert report.replies >= 200
    assert not report.failures


def test_a_chunk_that_a_decode_row_shortens_leaves_the_right_state(tight, reference):
    """Stock files the state of depth 575 under 512 here, and answers wrongly."""
    tight.flush()
    client = Client(tight)
    prompt, before = client.tokens(578), mixed_steps(tight)
    with contextlib.closing(client.stream(client.tokens(20), 2000, logprobs=False)) as decoding:
        next(decoding)
        client.ask(prompt, logprobs=False)
        assert mixed_steps(tight) - before >= 3
    assert cached(client.ask(prompt + client.tokens(5), 8)) >= 512
    assert client.worst_error(reference) <= TOLERANCE


@pytest.mark.slow
def test_a_planted_fault_fails_the_soak(model, reference, tmp_path):
    config = Config(page=64, mixed=False, overlap=True)
    server = config.server(model, tmp_path)
    switch, env = faults.switch_in(tmp_path)  # In place of the probe, which counts mixed steps.
    server._env |= env
    with server:
        for seed, fault in enumerate(["one layer left out", "snapshot one token short", ""]):
            switch.write_text(fault)
            failures = soak(server, config, reference, replies=60, seed=seed).failures
            assert any("is wrong by" in failure for failure in failures) == bool(fault), fault
