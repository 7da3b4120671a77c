import pytest

from sglang_gdn_cache.harness.contestants import OURS
from testbed.rewrites import REWRITES
from testbed.scenarios import SCENARIOS, Setting, play

pytestmark = pytest.mark.live

AT_LEAST = {
    "Chat that only appends": [1299],
    "Template drops reasoning": [960, 1152],
    "Rewritten tail crosses a boundary": [960],
    "Aligned prompt, repeated": [960],
    "Regenerate": [960],
    "Second user of a system prompt": [960],
    "System prompt outlives a chat": [960],
    "Sibling of a request still decoding": [1984],
    "Fan-out": [11904],
    "Fork in a long prompt": [4096],
    "Earlier turn edited": [1280],
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_scenario_hits_and_answers_rightly(server, reference, name):
    outcome = play(name, SCENARIOS[name], server, reference, Setting())
    assert [hit.at_least for hit in outcome.hits] == AT_LEAST[name]
    assert outcome.met, outcome


@pytest.mark.parametrize("name", REWRITES)
def test_the_rewrite_hits_and_answers_rightly(server, reference, name):
    outcome = play(name, REWRITES[name], server, reference, Setting())
    print(name, outcome)
    assert outcome.met, outcome


@pytest.mark.slow
class TestOtherSizes:
    @pytest.fixture(
        scope="class",
        params=[(64, 2048, 1000), (16, 512, 777), (1, 4096, 1411)],
        ids=lambda sizes: "page{}-chunk{}-size{}".format(*sizes),
    )
    @classmethod
    def sized(cls, request, model):
        page, chunk, size = request.param
        with OURS.server(model, "--page-size", page, "--chunked-prefill-size", chunk) as server:
            yield server, Setting(size, page, chunk)

    @pytest.mark.parametrize("name", SCENARIOS | REWRITES)
    def test_the_scenario_hits_and_answers_rightly(self, sized, reference, name):
        server, setting = sized
        outcome = play(name, (SCENARIOS | REWRITES)[name], server, reference, setting)
        assert outcome.met, outcome
