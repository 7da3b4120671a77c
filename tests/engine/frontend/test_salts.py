"""Salts on the routes that need a model which the live tests do not have."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
from fastapi import FastAPI
from sglang.srt.entrypoints.http_server import app
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
from starlette.testclient import TestClient

from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.frontend import adjustments
from sglang_gdn_cache.engine.hooks import generation, namespaces
from sglang_gdn_cache.engine.launch import settings

MANAGER = SimpleNamespace(
    model_config=SimpleNamespace(token_id_vocab_size=9), elastic_worker_count=1
)


class Serving:
    """Stands in for a route's handler, which passes its HTTP request on with what it builds."""

    def __init__(self, kind):
        self.obj = kind(text="a")

    async def handle_request(self, _, raw_request):
        async def generate(*_):
            yield {}

        return await anext(generation.generate_request(generate, MANAGER, self.obj, raw_request))

    async def create_transcription(self, raw_request, **_):
        return await self.handle_request(None, raw_request)

    def namespace(self):
        if isinstance(self.obj, GenerateReqInput):
            return self.obj.cache_salt
        params = SimpleNamespace(
            custom_params=(self.obj.sampling_params or {}).get("custom_params")
        )
        req = SimpleNamespace(sampling_params=params, extra_key=None)
        namespaces.separate_by_salt(lambda *_: None, None, req)
        return req.extra_key


@pytest.mark.parametrize(
    ("route", "name", "kind", "body"),
    [
        ("/v1/rerank", "rerank", GenerateReqInput, {"query": "a", "documents": ["b"]}),
        ("/v1/rerank", "rerank", EmbeddingReqInput, {"query": "a", "documents": ["b"]}),
        ("/v1/classify", "classify", EmbeddingReqInput, {"input": "a"}),
        ("/invocations", "embedding", EmbeddingReqInput, {"input": "a"}),
        ("/v1/audio/transcriptions", "transcription", GenerateReqInput, None),
    ],
)
def test_a_salt_reaches_the_request_that_a_route_builds(monkeypatch, route, name, kind, body):
    def namespace(**salt):
        serving = Serving(kind)
        bare = FastAPI(routes=app.routes)  # Without the middleware, which needs a server.
        setattr(bare.state, f"openai_serving_{name}", serving)
        sent = {"json": body | salt} if body else {"data": salt, "files": {"file": b"audio"}}
        assert TestClient(bare).post(route, **sent).status_code == 200
        return serving.namespace()

    seams.install()
    monkeypatch.setattr(adjustments, "counters", dict)
    with mock.patch.dict(os.environ):
        settings.set_enabled(True)
        none, a, b, again = namespace(), *(namespace(cache_salt=salt) for salt in "aba")
    assert none is None and a == again and len({none, a, b}) == 3
