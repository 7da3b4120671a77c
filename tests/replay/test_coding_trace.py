import json

import pytest

from benchmarks.coding_trace import convert
from sglang_gdn_cache.replay.traces.files import read_trace


def request(t, length, out=10, ids=None):
    return {"t": t, "in": length, "out": out, "hash_ids": ids or list(range(length // 64))}


def saved(folder, *conversations):
    for number, requests in enumerate(conversations):
        (folder / f"{number}.json").write_text(json.dumps({"block_size": 64, "requests": requests}))
    return sorted(folder.glob("*.json"))


def test_turns_share_within_a_conversation_and_never_across(tmp_path):
    rewritten = request(9, 2000, ids=[*range(17), *range(100, 114)])
    turns = [request(0, 1100, 7), request(1, 1100, 8), request(5, 1600), rewritten]
    helper = {"t": 2, "type": "subagent", "requests": [request(0, 640)]}
    files = saved(tmp_path, [*turns, helper, request(10, 9000), request(11, 700)], turns[:1])
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, convert(files, 3600, 5000, seed=0))))
    found = sorted((r.prompt_len, r.output_len, r.shared) for r in read_trace(path))
    assert found == [(1100, 7, 0), (1100, 8, 0), (1600, 10, 1108), (2000, 10, 1024)]


def test_a_file_of_another_shape_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"0\.json: the field 'in' is missing"):
        convert(saved(tmp_path, [{"t": 0}]), 3600, 5000, seed=0)
