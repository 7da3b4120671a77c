"""Argument parsing and clean-up that the demo and the benchmarks share."""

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
    """Parse a whole number above zero, for argparse."""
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
    """Yield a temporary folder, and turn a signal or a server's failure into a non-zero exit.

    The exit unwinds the stack, which stops the servers. They run in sessions of their own, so a
    terminal's signal does not reach them.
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
