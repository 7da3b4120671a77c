import bz2
import gzip
import io
import json
import lzma
import random
import zipfile

import pytest
import zstandard

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces import mooncake
from sglang_gdn_cache.replay.traces.files import read_trace

GOOD = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("trace.jsonl", data)
    return buffer.getvalue()


def two_frames(data):
    return zstandard.compress(data[:999]) + zstandard.compress(data[999:])


def rewritten(change):
    return lambda lines: "\n".join(json.dumps(change(json.loads(x))) for x in lines).encode()


def as_strings(record):
    return {k: [*map(str, v)] if k == "hash_ids" else str(v) for k, v in record.items()}


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, two_frames, zipped]
SAVED = {
    "bom and crlf": lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
    "utf-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "blank lines": lambda lines: "\n \n".join(["", *lines, ""]).encode(),
    "unsorted": lambda lines: "\n".join(random.Random(0).sample(lines, len(lines))).encode(),
    "extra fields": rewritten(lambda record: record | {"user": {"name": "é"}}),
    "strings": rewritten(as_strings),
    "floats": rewritten(lambda record: record | {"input_length": float(record["input_length"])}),
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "trace").write_bytes(data)
        return read_trace(tmp_path / "trace", **options)

    return read


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(how, read, chat_lines, chat_file):
    assert read(SAVED[how](chat_lines)) == read_trace(chat_file)


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_is_known_by_content_and_a_cut_file_is_refused(compress, read, chat_file):
    data = compress(chat_file.read_bytes())
    assert read(data) == read_trace(chat_file)
    with pytest.raises(ReplayError, match="damaged or cut short"):
        read(data[:-40])


def test_requests_with_one_timestamp_do_not_depend_on_their_order_in_the_file(read):
    lines = [json.dumps(GOOD | {"hash_ids": [1, n], "output_length": n}) for n in (2, 3, 4)]
    assert read("\n".join(lines).encode()) == read("\n".join(lines[::-1]).encode())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 1', "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ("[" * 100_000, "recursion"),
        (json.dumps({"timestamp": 1}), "no input_length, output_length, hash_ids"),
        (json.dumps(GOOD | {"timestamp": float("nan")}), "timestamp must be a number"),
        (json.dumps(GOOD | {"input_length": "many"}), 'input_length must be a number, not "many"'),
        (json.dumps(GOOD | {"input_length": 600.5}), "whole number"),
        (json.dumps(GOOD | {"input_length": "1e999999999"}), "must be a number"),
        (json.dumps(GOOD | {"output_length": -1}), "at least 0"),
        (json.dumps(GOOD | {"output_length": 10**9}), "over the limit of 4,194,304"),
        (json.dumps(GOOD | {"hash_ids": [1, True]}), "each of hash_ids"),
        (json.dumps(GOOD | {"hash_ids": [1, 2, 3]}), "--block-size"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_line_is_named_by_number_and_cause(line, cause, read):
    with pytest.raises(ReplayError, match=f"line 3: .*{cause}"):
        read(f"{json.dumps(GOOD)}\n\n{line}\n".encode())


def test_an_endless_line_is_refused(read):
    with pytest.raises(ReplayError, match="line 1: it is over the limit of 16 MiB"):
        read(gzip.compress(b"7" * (mooncake.MAX_LINE + 9), 1))


def test_an_empty_or_missing_file_is_refused(read, tmp_path):
    with pytest.raises(ReplayError, match="has no requests"):
        read(b"\n")
    with pytest.raises(ReplayError, match="No such file"):
        read_trace(tmp_path / "absent")
