"""A real SGLang server in a child process."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import psutil
import requests

_REQUEST_TIMEOUT = 600

_CPU_ENV = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # With its adaptive thresholds, glibc maps a prefill's temporaries afresh, more often in one
    # process than in the next, and the page faults blur every comparison of times.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


class ServerError(RuntimeError):
    """The server exited, did not start, or refused a request."""


@functools.cache
def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server:
    """Runs `sglang.launch_server` for the length of a `with` block.

    `flags` come last on the command line, so they override the defaults chosen here.
    """

    def __init__(
        self,
        model: str | Path,
        *flags: object,
        env: Mapping[str, str] | None = None,
        log: str | Path | None = None,
        start_timeout: float = 900,
    ) -> None:
        port = _free_port()
        self.model = model
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(log or Path(tempfile.mkdtemp(prefix="sglang-")) / "server.log")
        self._start_timeout = start_timeout
        self._command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
        self._command += ["--host", "127.0.0.1", "--port", str(port)]
        self._env = dict(os.environ)
        if not has_gpu():
            self._command += ["--device", "cpu", "--dtype", "float32", "--sleep-on-idle"]
            self._env |= _CPU_ENV
        self._command += map(str, flags)
        self._env |= env or {}

    def __enter__(self) -> Self:
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        # If this process is killed, the pipe closes and the guard ends the server.
        self._guard = subprocess.Popen(
            ["sh", "-c", f"read _; kill -s KILL -- -{self.process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End the server's process group, which includes workers that it has orphaned."""
        workers = []
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                workers = psutil.Process(self.process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        self._guard.kill()
        self._guard.wait()
        self.process.wait()

    def is_ready(self) -> bool:
        return requests.get(f"{self.url}/health", timeout=30).ok

    def _error(self, what: str) -> ServerError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-60:])
        return ServerError(f"{what}. The end of {self.log}:\n{tail}")

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._start_timeout
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise self._error(f"The server exited with status {self.process.returncode}")
            with contextlib.suppress(requests.RequestException):
                if self.is_ready():
                    return
            time.sleep(0.25)
        raise self._error(f"The server was not ready after {self._start_timeout:.0f} seconds")

    def post(self, route: str, body: Any = None) -> requests.Response:
        """POST JSON, and raise `ServerError` unless the server accepts it."""
        try:
            response = requests.post(self.url + route, json=body, timeout=_REQUEST_TIMEOUT)
        except requests.RequestException as error:
            raise self._error(f"The server did not answer {route}") from error
        if not response.ok:
            raise self._error(f"{route} gave {response.status_code}: {response.text}")
        return response

    def generate(
        self,
        input_ids: Sequence[int],
        max_new_tokens: int = 8,
        *,
        logprobs: bool = True,
        sampling: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        """Return the reply of /generate: greedy, unless `sampling` says otherwise.

        Logprobs are those of the output alone. Asking for the prompt's would bypass the cache.
        """
        body = {
            "input_ids": list(input_ids),
            "sampling_params": {"temperature": 0, "max_new_tokens": max_new_tokens}
            | dict(sampling or {}),
        }
        if logprobs:
            fields = {"return_logprob": True, "top_logprobs_num": 5} | fields
        return dict(self.post("/generate", body | fields).json())

    def flush(self) -> None:
        """Empty the prefix cache, once the requests in flight have ended."""
        self.post("/flush_cache?timeout=60")


def start_all(
    stack: contextlib.ExitStack, servers: Mapping[str, Server]
) -> dict[str, Future[Server]]:
    """Start servers side by side, until `stack` ends. Each result raises if its server failed."""
    with ThreadPoolExecutor(len(servers)) as pool:
        return {name: pool.submit(stack.enter_context, each) for name, each in servers.items()}
