"""Requests to a running server, for the commands that examine one."""

import requests


class RemoteError(Exception):
    """The server cannot be examined. The message says why, for the operator."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def base_url(server: str) -> str:
    """Return a server's root URL, given that, `host:port`, or its /v1 or /metrics address."""
    url = server if "://" in server else f"http://{server}"
    return url.rstrip("/").removesuffix("/metrics").removesuffix("/v1")


def fetch(
    url: str, timeout: float, body: object = None, api_key: str | None = None
) -> requests.Response:
    """GET `url`, or POST `body` to it as JSON. Raises `RemoteError` unless that succeeds."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    method = "GET" if body is None else "POST"
    try:
        response = requests.request(method, url, json=body, headers=headers, timeout=timeout)
    except (requests.RequestException, UnicodeError) as error:
        raise RemoteError(f"No server answers at {url} ({type(error).__name__}).") from None
    if not response.ok:
        said = f": {response.text[:300]!r}" if response.text else ""
        status = response.status_code
        raise RemoteError(f"{url} gave {status} {response.reason}{said}.", status)
    return response
