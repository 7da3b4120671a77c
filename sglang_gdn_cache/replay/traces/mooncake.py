"""Reads Mooncake's JSONL: `timestamp` (ms), `input_length`, `output_length` and `hash_ids`.

In AIPerf's dialect, the rows of one `session_id` are turns that hold only their new tokens. They
need no `hash_ids`, and may give a `delay` after the last answer in place of a timestamp.

A byte-order mark, UTF-16, CRLF, blank lines, unsorted times, extra fields and numbers written as
strings are all accepted. A broken line is reported with its number and the cause.
"""

import json
import logging
import math
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from itertools import pairwise
from typing import Any, NamedTuple, TextIO

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.blocks import BlockRequest, link, prefix_ids
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import (
    MAX_REQUEST_TOKENS,
    MAX_REQUESTS,
    SESSION_SECONDS,
    Cue,
    Request,
)

logger = logging.getLogger(__name__)

MAX_LINE = 16 << 20
TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")


class _Row(NamedTuple):
    request: BlockRequest
    """Its time is NaN if the row has no timestamp."""
    line: int
    session: str | None
    delay: float | None


def read(
    text: TextIO, block_size: int, per_second: int, keep_replies: bool, recorded: Timing
) -> list[Request]:
    """Read a trace. An answer takes the `recorded` time, where a row gives only a delay."""
    rows = _rows(text, block_size, per_second)
    if all(row.session is None for row in rows):
        return link(sorted(row.request for row in rows), block_size, keep_replies)
    named: dict[object, list[_Row]] = {}
    for row in rows:
        named.setdefault(row.line if row.session is None else row.session, []).append(row)
    sessions = [_timed(turns, number, recorded) for number, turns in enumerate(named.values())]
    are_whole = _hold_whole_prompts(sessions)
    order = sorted(
        (row.request.seconds, turn, number)
        for number, turns in enumerate(sessions)
        for turn, row in enumerate(turns)
    )
    rows = [sessions[number][turn] for _, turn, number in order]
    trace = link(
        [
            row.request if are_whole or not turn else row.request._replace(prefixes=prefix_ids([]))
            for row, (_, turn, _) in zip(rows, order, strict=True)
        ],
        block_size,
        keep_replies and are_whole,
    )
    latest: dict[int, int] = {}
    for index, (row, (seconds, turn, number)) in enumerate(zip(rows, order, strict=True)):
        request = replace(trace[index], cue=Cue(number))
        if turn:
            last = trace[latest[number]]
            gap = seconds - last.seconds - recorded.held(last.output_len)
            pause = gap if row.delay is None else row.delay
            request = replace(request, cue=Cue(number, ((latest[number], pause),)))
            if not are_whole:
                request = _continued(request, latest[number], last, keep_replies, row.line)
        trace[index], latest[number] = request, index
    return trace


def _timed(turns: list[_Row], session: int, recorded: Timing) -> list[_Row]:
    """Put a session's turns in order, and give a time to each that has none."""
    if not any(math.isnan(row.request.seconds) for row in turns):
        return sorted(turns, key=lambda row: row.request.seconds)
    timed: list[_Row] = []
    answered = session * SESSION_SECONDS
    for row in turns:
        if math.isnan(seconds := row.request.seconds):
            seconds = answered + (row.delay or 0)
        seconds = max(seconds, timed[-1].request.seconds) if timed else seconds
        timed.append(row._replace(request=row.request._replace(seconds=seconds)))
        answered = seconds + recorded.held(row.request.output_len)
    return timed


def _hold_whole_prompts(sessions: list[list[_Row]]) -> bool:
    """Whether most turns open with the first block of the one before, as new tokens would not."""
    pairs = [
        (one.request.prefixes[:1], other.request.prefixes[:1])
        for turns in sessions
        for one, other in pairwise(turns)
    ]
    are_whole = 2 * sum(bool(one) and one == other for one, other in pairs) >= len(pairs)
    if pairs:
        reading = "repeat their history" if are_whole else "hold only their new tokens"
        logger.warning("By their hash_ids, the turns of a session_id %s.", reading)
    return are_whole


def _continued(new: Request, source: int, last: Request, keep_replies: bool, line: int) -> Request:
    """Put the history before a turn's new tokens. A dropped reply gives way to as many others."""
    history = last.prompt_len + last.output_len
    if history + new.prompt_len + new.output_len > MAX_REQUEST_TOKENS:
        raise ReplayError(
            f"line {line}: its session grows over the limit of {MAX_REQUEST_TOKENS:,} tokens"
        )
    shared = history if keep_replies else last.prompt_len
    return replace(new, prompt_len=history + new.prompt_len, source=source, shared=shared)


def _rows(text: TextIO, block_size: int, per_second: int) -> list[_Row]:
    records: list[_Row] = []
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
                records.append(_parse(line, number, block_size, per_second))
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


def _parse(line: str, number: int, block_size: int, per_second: int) -> _Row:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object. Each line must hold one request")
    session = record.get("session_id")
    needed = _FIELDS if session is None else ("input_length", "output_length")
    if missing := [name for name in needed if record.get(name) is None]:
        raise ValueError(f"it has no {', '.join(missing)}")
    seconds, delay = math.nan, None
    if record.get("timestamp") is not None:
        seconds = float(_number("timestamp", record["timestamp"])) / per_second
    if session is not None and record.get("delay") is not None:
        delay = float(_number("delay", record["delay"])) / per_second
        if delay < 0:
            raise ValueError(f"delay must be at least 0, not {_shown(record['delay'])}")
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
    ids = [] if record.get("hash_ids") is None else record["hash_ids"]
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, not {_shown(ids)}")
    blocks = math.ceil(prompt_len / block_size)
    if (ids or session is None) and not prompt_len // block_size <= len(ids) <= blocks:
        raise ValueError(
            f"it has {len(ids)} hash_ids, but {prompt_len} tokens make {blocks} blocks of "
            f"{block_size}. If the trace has another block size, give --block-size"
        )
    if not all(type(block) is int for block in ids):
        ids = [_integer("each of hash_ids", block) for block in ids]
    request = BlockRequest(seconds, prompt_len, output_len, prefix_ids(ids))
    return _Row(request, number, None if session is None else str(session), delay)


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
