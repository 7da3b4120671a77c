"""A prefill server and a decode server on loopback, joined by Mooncake's TCP transport."""

import contextlib
import itertools
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import requests

from sglang_gdn_cache.harness.client import Reply, stream
from sglang_gdn_cache.harness.server import Server, ServerError, _free_port

_LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}


class Pair(Server):
    """The prefill server, with its `decode` server. A request goes to both, as from a router."""

    def __init__(
        self,
        model: Path,
        *flags: object,
        env: Mapping[str, str] | None = None,
        log: Path,
        decode_flags: Sequence[object] = ("--enable-gdn-cache",),
    ) -> None:
        self.bootstrap_port = _free_port()
        self._both = (
            *("--disaggregation-transfer-backend", "mooncake_tcp"),
            *("--disaggregation-bootstrap-port", self.bootstrap_port),
        )
        page = flags[flags.index("--page-size") + 1] if "--page-size" in flags else 1
        self._decode_flags = (*decode_flags, "--page-size", page, "--max-running-requests", 16)
        role = ("--disaggregation-mode", "prefill")
        super().__init__(
            model, *flags, *self._both, *role, env=_LOOPBACK | dict(env or {}), log=log
        )
        self._rooms = itertools.count(1)
        self._senders = ThreadPoolExecutor(64)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            super().__enter__()
            stack.callback(self.stop)
            self.start_decode()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.decode.stop()
        self.stop()

    def start_decode(self) -> None:
        flags = (*self._decode_flags, *self._both, "--disaggregation-mode", "decode")
        log = self.log.with_suffix(".decode.log")
        self.decode = Server(self.model, *flags, env=_LOOPBACK, log=log).__enter__()

    def room(self) -> dict[str, object]:
        """The fields by which the two servers find each other's half of a request."""
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
        return address | {"bootstrap_room": next(self._rooms)}

    def prefill(self, *args: Any, **fields: Any) -> Future[Reply]:
        """Send the prefill server's half alone."""
        return self._senders.submit(super().generate, *args, **fields)

    def generate(self, *args: Any, **fields: Any) -> Reply:
        """The decode server's reply, with the prefill server's report."""
        fields |= self.room()
        prefilled = self.prefill(*args, **fields)
        reply = self.decode.generate(*args, **fields)
        reply["meta_info"]["gdn_cache"] = prefilled.result()["meta_info"].get("gdn_cache")
        return reply

    def stream(self, *args: Any, **fields: Any) -> Generator[Reply, None, None]:
        """For a request that is to be interrupted: a broken transfer counts as its abort."""
        fields |= self.room()
        self.prefill(*args, **fields)
        try:
            yield from stream(self.decode, *args, **fields)
        except ServerError:
            yield {"meta_info": {"finish_reason": {"type": "abort"}}}

    def post(self, route: str, body: Any = None) -> requests.Response:
        if route == "/abort_request":
            self.decode.post(route, body)
        return super().post(route, body)
