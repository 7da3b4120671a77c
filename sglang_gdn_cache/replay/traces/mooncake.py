"""Reads Mooncake's JSONL: `timestamp` (ms), `input_length`, `output_length` and `hash_ids`.

A byte-order mark, UTF-16, CRLF, blank lines, unsorted times, extra fields and numbers written as
strings are all accepted. A broken line is reported with its number and the cause.
"""

import codecs
import io
import json
import math
from decimal import Decimal, InvalidOperation
from typing import Any

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.blocks import BlockRequest, prefix_ids
from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS, MAX_REQUESTS

MAX_LINE = 16 << 20
TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")


def read(stream: io.BufferedReader, block_size: int, per_second: int = 1000) -> list[BlockRequest]:
    text = io.TextIOWrapper(stream, _encoding(stream.peek(4)), errors="replace")
    records: list[BlockRequest] = []
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        try:
            if not records:
                _check_opening(line.lstrip("\ufeff \t"))
            if len(line) > MAX_LINE:
                raise ValueError(f"it is over the limit of {MAX_LINE >> 20} MiB")
            if len(records) == MAX_REQUESTS or number > 2 * MAX_REQUESTS:
                raise ValueError(f"a trace is limited to {MAX_REQUESTS:,} requests")
            # Files that were joined keep a byte-order mark each.
            if line := line.strip().strip("\ufeff\x1a").strip():
                records.append(_parse(line, block_size, per_second))
        except json.JSONDecodeError as error:
            raise ReplayError(
                f"line {number}: not valid JSON ({error.msg}, column {error.colno}). "
                "Each line must hold one whole request."
            ) from error
        except (ValueError, RecursionError) as error:
            raise ReplayError(f"line {number}: {error}") from error
    return records


def _check_opening(line: str) -> None:
    if line.startswith("["):
        raise ValueError(
            "this is a JSON array, but a trace has one request a line. "
            "Convert it with `jq -c '.[]'`."
        )


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in head[:2]:
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8"


def _parse(line: str, block_size: int, per_second: int) -> BlockRequest:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object. Each line must hold one request")
    if missing := [name for name in _FIELDS if record.get(name) is None]:
        raise ValueError(f"it has no {', '.join(missing)}")
    seconds = float(_number("timestamp", record["timestamp"])) / per_second
    prompt_len = _integer("input_length", record["input_length"])
    output_len = _integer("output_length", record["output_length"])
    if prompt_len < 1:
        raise ValueError(f"input_length must be at least 1, not {prompt_len}")
    if output_len < 0:
        raise ValueError(f"output_length must be at least 0, not {output_len}")
    if prompt_len + output_len > MAX_REQUEST_TOKENS:
        raise ValueError(
            f"input_length and output_length come to {prompt_len + output_len:,} tokens, "
            f"over the limit of {MAX_REQUEST_TOKENS:,}"
        )
    ids = record["hash_ids"]
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, not {_shown(ids)}")
    blocks = math.ceil(prompt_len / block_size)
    if not prompt_len // block_size <= len(ids) <= blocks:
        raise ValueError(
            f"it has {len(ids)} hash_ids, but {prompt_len} tokens make {blocks} blocks of "
            f"{block_size}. If the trace has another block size, give --block-size"
        )
    if not all(type(block) is int for block in ids):
        ids = [_integer("each of hash_ids", block) for block in ids]
    return BlockRequest(seconds, prompt_len, output_len, prefix_ids(ids))


def _number(name: str, value: Any) -> Decimal:
    try:
        if type(value) in (int, float, str) and (number := Decimal(value)).copy_abs() < 1e80:
            return number
    except InvalidOperation:
        pass
    raise ValueError(f"{name} must be a number, not {_shown(value)}")


def _integer(name: str, value: Any) -> int:
    number = _number(name, value)
    if number != number.to_integral_value():
        raise ValueError(f"{name} must be a whole number, not {_shown(value)}")
    return int(number)


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:37] + "..."
