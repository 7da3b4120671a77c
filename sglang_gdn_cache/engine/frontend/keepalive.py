"""Keeps a stream's connection from falling silent while its request waits for the scheduler."""

import asyncio
import contextlib
import time

import meteorjson
from starlette.datastructures import Headers
from starlette.types import Message, Send

SILENCE_SECONDS = 10.0

PING = b'event: ping\ndata: {"type":"ping"}\n\n'
"""The event that Anthropic's own API sends."""
BLANK_LINES = b"\n\n"
"""An empty event. SGLang's benchmark client would parse a comment as JSON, and fail."""
SPACE = b" "
"""A space, which starts the next line. Ollama's clients would fail on an empty line."""

_EVENTS = "text/event-stream"
_STREAMS = (_EVENTS, "application/x-ndjson")
_START, _BODY = "http.response.start", "http.response.body"


class KeepAlive:
    """Stands between a route and its client. It adds nothing until a stream has been silent."""

    def __init__(self, send: Send, filler: bytes) -> None:
        self._send, self._filler = send, filler
        self._task: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._sent_at = 0.0
        self._is_open = self._has_failed = False

    def watch(self) -> None:
        """Begin, even for a stream whose route sends its headers only with its first output."""
        if self._task is None:
            self._sent_at = time.monotonic()
            self._task = asyncio.create_task(self._fill_silences())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def send(self, message: Message) -> None:
        async with self._turn:
            if message["type"] == _START:
                if self._is_open:
                    self._has_failed = message["status"] != 200
                    return
                self._is_open = True
                if Headers(raw=message["headers"]).get("content-type", "").startswith(_STREAMS):
                    self.watch()
                else:
                    self.stop()
            elif not message.get("more_body"):
                self.stop()
                if self._has_failed:
                    message = {"type": _BODY, "body": _error_event(message["body"])}
            await self._send(message)
            self._sent_at = time.monotonic()

    async def _fill_silences(self) -> None:
        # If the client has gone, the route finds that out by itself and aborts the request.
        with contextlib.suppress(OSError):
            while True:
                await asyncio.sleep(self._sent_at + SILENCE_SECONDS - time.monotonic())
                async with self._turn:
                    if time.monotonic() >= self._sent_at + SILENCE_SECONDS:
                        await self._fill()

    async def _fill(self) -> None:
        if not self._is_open:
            self._is_open = True
            headers = [(b"content-type", f"{_EVENTS}; charset=utf-8".encode())]
            await self._send({"type": _START, "status": 200, "headers": headers})
        await self._send({"type": _BODY, "body": self._filler, "more_body": True})
        self._sent_at = time.monotonic()


def _error_event(reply: bytes) -> bytes:
    """A route's error reply, as OpenAI's streams carry an error once their status has gone out."""
    error = meteorjson.loads(reply)
    return b"data: %b\n\ndata: [DONE]\n\n" % meteorjson.dumps({"error": error.get("error", error)})
