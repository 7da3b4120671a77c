"""What the demo and the benchmarks share as commands."""

import argparse
import contextlib
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sglang_gdn_cache.harness.server import ServerError

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, not {text!r}")
    return int(text)


def _stop(number: int, _: object) -> None:
    # A second Ctrl-C must not interrupt the stopping of a server.
    for each in _SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder, in which a signal or a server's failure unwinds and exits non-zero.

    Servers run in sessions of their own, so only unwinding stops them.
    """
    handlers = {number: signal.signal(number, _stop) for number in _SIGNALS}
    try:
        with tempfile.TemporaryDirectory(prefix="gdn-cache-") as folder:
            yield Path(folder)
    except ServerError as error:
        sys.exit(str(error))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
