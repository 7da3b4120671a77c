"""Reads a trace, and tells its format by its first bytes."""

import codecs
import io
from dataclasses import replace
from pathlib import Path

from sglang_gdn_cache.replay import LFS_ADVICE, LFS_POINTER, ReplayError
from sglang_gdn_cache.replay.traces import dumps, mooncake, weka
from sglang_gdn_cache.replay.traces.containers import blaming, members
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import MAX_REQUESTS, Request

_PICKLE = b"\x80"
_HEAD_BYTES = 1 << 16


def read_trace(
    path: Path,
    block_size: int = 512,
    keep_replies: bool = True,
    time_unit: str = "ms",
    recorded: Timing | None = None,
    client: weka.Client | None = None,
) -> list[Request]:
    """Read one Mooncake file, or any number of Weka files or of SGLang's request dumps.

    `recorded` is the speed of the server behind a Mooncake file, and `client` sends Weka's.
    """
    served: list[dumps.Served] = []
    sessions: list[weka.Session] = []
    trace: list[Request] = []
    for name, stream in members(path):
        with blaming(name):
            head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            if head.startswith(LFS_POINTER):
                raise ReplayError(LFS_ADVICE)
            had_lines, encoding = bool(trace), _encoding(head)
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            if head.startswith(_PICKLE) or (path.is_dir() and ".pkl" in Path(name).suffixes):
                served += dumps.read(stream)
            elif weka.recognises(head.decode(encoding, "replace")):
                sessions += weka.read(text, keep_replies, client or weka.Client())
            else:
                unit = mooncake.TIME_UNITS[time_unit]
                trace = mooncake.read(text, block_size, unit, keep_replies, recorded or Timing())
            if had_lines or sum(map(bool, (served, sessions, trace))) > 1:
                raise ReplayError(
                    "only Weka files, or only request dumps, can be replayed together. "
                    "Name a Mooncake file by itself."
                )
        if len(served) + sum(len(each.requests) for each in sessions) > MAX_REQUESTS:
            raise ReplayError(f"{path} has over {MAX_REQUESTS:,} requests. Replay a part of it.")
    trace = trace or weka.merged(sessions) or dumps.link(served)
    if not trace:
        raise ReplayError(f"{path} has no requests.")
    return [replace(request, seconds=request.seconds - trace[0].seconds) for request in trace]


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in head[:2]:
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8"
