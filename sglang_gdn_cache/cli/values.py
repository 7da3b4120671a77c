"""The types of command-line values."""

import argparse
import math
import re
from contextlib import suppress

_MAX_MEMORY = 10**14
_MAX_RATIO = 1000
_MAX_PERIOD = 168 * 3600


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([KMGT])(I?)B?", text.strip().upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 64GiB")
    value = float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1)
    if not 1 <= value <= _MAX_MEMORY:
        raise argparse.ArgumentTypeError(f"{text!r} must be above 0 and at most 100TB")
    return round(value)


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.strip(", ").split(",")]


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def whole(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def ratio(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) <= _MAX_RATIO:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {_MAX_RATIO}")


def seconds(text: str) -> float:
    return _amount(text, "seconds")


def milliseconds(text: str) -> float:
    """Parse a number of milliseconds, and return it in seconds."""
    return _amount(text, "milliseconds") / 1000


def period(text: str) -> float:
    """Parse a time such as 90s, 10m or 1h, and return it in seconds. A bare number is seconds."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([smh]?)", text.strip().lower())
    value = float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1) if match else 0
    if not 0 < value <= _MAX_PERIOD:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time such as 90s, 10m or 1h, up to 168h"
        )
    return value


def nats(text: str) -> float:
    if not (value := _amount(text, "nats")):
        raise argparse.ArgumentTypeError(f"{text!r} must be above 0")
    return value


def _amount(text: str, unit: str) -> float:
    try:
        if math.isfinite(value := float(text)) and value >= 0:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of {unit}")
