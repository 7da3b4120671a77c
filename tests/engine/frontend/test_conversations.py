from types import SimpleNamespace

import pytest
from starlette.datastructures import Headers

from sglang_gdn_cache.engine.frontend import conversations


def name(headers, **sampling):
    conversations.carry(Headers(headers), sampling)
    params = SimpleNamespace(custom_params=sampling.get("custom_params"))
    return conversations.name_of(SimpleNamespace(sampling_params=params))


def test_any_of_the_headers_names_a_conversation_and_a_session_comes_first():
    named = name({"X-Correlation-ID": "a"})
    assert named is not None and named != name({"X-Correlation-ID": "é"})
    assert named == name({"X-Dynamo-Session-ID": "a"})
    assert named == name({"X-Session-ID": "a", "X-Correlation-ID": "b"})
    assert name({}) is name({"X-Session-ID": ""}) is None


@pytest.mark.parametrize("params", [{"gdn_checkpoints": [4]}, "no object"])
def test_a_clients_own_custom_params_are_kept(params):
    conversations.carry({"x-session-id": "a"}, sampling := {"custom_params": params})
    kept = sampling["custom_params"]
    assert kept == params if isinstance(params, str) else kept.items() > params.items()
