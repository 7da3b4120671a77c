import asyncio

import pytest

from sglang_gdn_cache.engine.frontend import keepalive

SILENCE = 0.02


def start(kind="text/event-stream", status=200):
    headers = [(b"content-type", kind.encode())]
    return {"type": "http.response.start", "status": status, "headers": headers}


def body(content, more=True):
    return {"type": "http.response.body", "body": content, "more_body": more}


def sent_for(*steps, watched=False):
    """What the client gets when a route sends these messages. None is a long silence."""
    sent = []

    async def send(message):
        sent.append(message)

    async def route():
        client = keepalive.KeepAlive(send, b"~")
        if watched:
            client.watch()
        for step in steps:
            await (client.send(step) if step else asyncio.sleep(4 * SILENCE))
        await asyncio.sleep(2 * SILENCE)
        assert len(asyncio.all_tasks()) == 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keepalive, "SILENCE_SECONDS", SILENCE)
        asyncio.run(route())
    return sent


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        (start(), body(b"a"), body(b"", False)),
        (start("application/json", 400), None, body(b"{}", False)),
    ],
)
def test_a_quick_stream_and_a_whole_reply_pass_unchanged(steps, watched):
    assert sent_for(*steps, watched=watched) == [step for step in steps if step]


@pytest.mark.parametrize("watched", [False, True])
def test_every_silence_is_filled_and_the_headers_go_once(watched):
    opening = (None, start()) if watched else (start(), None)
    first, *rest = sent_for(*opening, body(b"a"), None, body(b"b", False), watched=watched)
    assert first["status"] == 200
    before, _, after = b"".join(message["body"] for message in rest).partition(b"a")
    assert {*before} == {*after[:-1]} == {*b"~"} and after.endswith(b"b")


@pytest.mark.parametrize("reply", [b'{"code":400}', b'{"error":{"code":400}}'])
def test_an_error_after_the_headers_becomes_the_streams_last_event(reply):
    *_, last = sent_for(None, start("application/json", 400), body(reply, False), watched=True)
    assert last["body"] == b'data: {"error":{"code":400}}\n\ndata: [DONE]\n\n'
    assert not last.get("more_body")
