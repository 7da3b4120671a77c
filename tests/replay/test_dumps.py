import os
import pickle
from array import array

import pytest
from sglang.srt.managers.io_struct import GenerateReqInput

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.files import read_trace


def record(seconds, reply, prompt_tokens=0, **request):
    output = {"text" if isinstance(reply, str) else "output_ids": reply}
    output["meta_info"] = {"completion_tokens": len(reply), "prompt_tokens": prompt_tokens}
    return GenerateReqInput(**request), output, seconds, seconds + 1


def dump(path, *records, **more):
    path.write_bytes(pickle.dumps({"server_args": {}, "requests": list(records), **more}))
    return path


def test_a_folder_of_dumps_gives_exact_sharing_in_order_of_arrival(tmp_path):
    dump(tmp_path / "a.pkl", record(12, [9], input_ids=array("q", [1, 2, 3, 4, 5, 6])))
    dump(
        tmp_path / "b.pkl",
        record(10, [4, 5], input_ids=[1, 2, 3]),
        record(13, [9], input_ids=[1, 2, 7]),
        record(14, [9], input_ids=[1, 2, 7], cache_salt="other"),
    )
    found = [(request.seconds, request.shared) for request in read_trace(tmp_path)]
    assert found == [(0, 0), (2, 5), (3, 2), (4, 0)]


def test_text_prompts_are_compared_by_characters_with_a_warning(tmp_path, caplog):
    first, second = record(0, "!", 4, text="aabbccdd"), record(1, "!", 3, text="aabbxx")
    assert read_trace(dump(tmp_path / "a.pkl", first, second))[1].shared == 2
    assert "estimated by characters" in caplog.text


def test_reading_a_dump_runs_none_of_its_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = dump(tmp_path / "a.pkl", record(0, [2], input_ids=[1]), config=MakesAFolder())
    assert len(read_trace(path)) == 1
    assert not (tmp_path / "made").exists()
    pickle.loads(path.read_bytes())
    assert (tmp_path / "made").exists()


def test_a_broken_dump_is_refused_with_its_cause(tmp_path):
    path = dump(tmp_path / "a.pkl", record(0, [2], input_ids=[1]), record(1, [2], input_ids=["x"]))
    with pytest.raises(ReplayError, match="request 2"):
        read_trace(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ReplayError, match="not a readable request dump"):
        read_trace(path)
