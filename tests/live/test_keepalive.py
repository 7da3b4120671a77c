"""A stream that waits is never silent for long, and its client notices nothing."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import anthropic
import openai
import pytest
import requests

from testbed.fleet import Router
from tests.live.test_safety import AdministeredServer

pytestmark = pytest.mark.live

LONGEST_SILENCE = 20
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
OLLAMA = {"options": {"num_predict": 2}}
STREAMS = {
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 2}},
    "/invocations": CHAT,
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": CHAT,
    "/api/chat": CHAT | OLLAMA,
    "/api/generate": {"prompt": "Hello"} | OLLAMA,
}


@contextlib.contextmanager
def crowded(server):
    """Takes every place in the shared server's batch, so that other requests queue."""
    long = {"max_new_tokens": 3000, "ignore_eos": True}
    crowd = {"input_ids": [[5 + i] for i in range(32)], "sampling_params": long, "stream": True}
    server.flush()
    with requests.post(f"{server.url}/generate", json=crowd, stream=True, timeout=60):
        wait_for(server, "num_running_reqs", 32)
        yield


def wait_for(server, name, count):
    deadline = time.monotonic() + 60
    while requests.get(f"{server.url}/v1/loads", timeout=60).json()["loads"][0][name] != count:
        assert time.monotonic() < deadline, f"{name} has not come to {count}"
        time.sleep(0.2)


def served(server):
    return requests.get(f"{server.url}/v1/models", timeout=60).json()["data"][0]["id"]


def chunks_of(reply):
    """Closing the generator hangs up."""
    with reply:
        yield from reply.iter_content(None)


def until_a_filler(url, route, body):
    """A stream's bytes so far, and the rest. It raises after a silence, as a proxy would."""
    reply = requests.post(
        url + route, json=body | {"stream": True}, stream=True, timeout=LONGEST_SILENCE
    )
    reply.raise_for_status()
    chunks, seen = chunks_of(reply), b""
    for chunk in chunks:
        seen += chunk
        if not chunk.strip() or chunk.startswith(b"event: ping"):
            return seen, chunks
    raise AssertionError(f"{route} ended while it was to wait: {seen}")


def official_clients(url, model):
    """Each reads a stream to its end, and returns the tokens generated."""
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    usage = {"model": model, "stream": True, "stream_options": {"include_usage": True}}

    def chat():
        return list(gpt.chat.completions.create(**CHAT, **usage))[-1].usage.completion_tokens

    def responses():
        events = gpt.responses.create(model=model, stream=True, **STREAMS["/v1/responses"])
        return list(events)[-1].response.usage.output_tokens

    def messages():
        with claude.messages.stream(model=model, **CHAT) as events:
            return events.get_final_message().usage.output_tokens

    return chat, responses, messages


def benchmark_client(url, model):
    from sglang.benchmark.traffic_requests import _stream_payloads

    async def read():
        body = STREAMS["/v1/completions"] | {"model": model, "stream": True}
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{url}/v1/completions", json=body) as reply,
        ):
            return [line async for line in _stream_payloads(reply)]

    *events, end = asyncio.run(read())
    return end == b"[DONE]" and all(json.loads(event)["choices"] for event in events)


def test_every_stream_outlasts_a_wait_and_its_client_reads_it(server):
    model = served(server)
    clients = official_clients(server.url, model)
    with ThreadPoolExecutor(16) as pool:
        with crowded(server):
            readers = [pool.submit(client) for client in clients]
            benchmark = pool.submit(benchmark_client, server.url, model)
            time.sleep(1)  # So these have waited at least as long as the raw streams.
            waiting = {
                route: pool.submit(until_a_filler, server.url, route, body | {"model": model})
                for route, body in STREAMS.items()
            }
            streams = {route: each.result() for route, each in waiting.items()}
        assert [reader.result() for reader in readers] == [2] * len(clients)
        assert benchmark.result()
    for route, (seen, rest) in streams.items():
        whole = seen + b"".join(rest)
        assert b'"gdn_cache"' in whole, route
        if route.startswith("/api"):  # Ollama's client parses every line.
            assert [json.loads(line) for line in whole.splitlines()][-1]["done"]


@pytest.mark.slow
def test_a_stream_outlasts_a_wait_behind_sglangs_router(server):
    model = served(server)
    with Router([server]) as router, ThreadPoolExecutor(8) as pool:
        with crowded(server):
            reader = pool.submit(official_clients(router.url, model)[0])
            time.sleep(1)
            waiting = [
                pool.submit(until_a_filler, router.url, route, STREAMS[route] | {"model": model})
                for route in (
                    "/generate",
                    "/v1/chat/completions",
                    "/v1/completions",
                    "/v1/messages",
                )
            ]
            streams = [each.result() for each in waiting]
        assert reader.result() == 2
        assert all(b'"gdn_cache"' in b"".join(rest) for _, rest in streams)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
def test_a_client_that_leaves_a_waiting_stream_aborts_its_request(server, route):
    with crowded(server):
        _, rest = until_a_filler(server.url, route, STREAMS[route] | {"model": served(server)})
        wait_for(server, "num_waiting_reqs", 1)
        rest.close()
        wait_for(server, "num_waiting_reqs", 0)
        wait_for(server, "num_running_reqs", 32)


@pytest.mark.slow
def test_an_error_after_the_headers_reaches_the_client(model):
    """A paused server does not even tokenize, so it finds the prompt too long only later."""
    with AdministeredServer(model, "--enable-gdn-cache") as server:
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=LONGEST_SILENCE)
        server.post("/pause_generation", {"mode": "in_place"})
        events = gpt.completions.create(model="default", prompt=[5] * 70_000, stream=True)
        server.post("/continue_generation", {})
        with pytest.raises(openai.APIError, match="context length"):
            list(events)
