"""The formats that name their sessions: Weka's, and AIPerf's dialect of Mooncake's."""

import io
import json
import tarfile
import zipfile

import pytest

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.results import Agents
from sglang_gdn_cache.replay.simulation.scripts import Scripts
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import SESSION_SECONDS, Cue
from sglang_gdn_cache.replay.traces.weka import Client


def call(t, ids, tail=0, api_time=1):
    lengths = {"in": 64 * len(ids) + tail, "out": 70}
    return {"t": t, "type": "n", **lengths, "hash_ids": ids, "api_time": api_time}


def sub_agent(t, seconds, *requests):
    return {"t": t, "type": "subagent", "duration_ms": 1000 * seconds, "requests": requests}


PLAIN = {"id": "a", "block_size": 64, "requests": [call(0, [1, 2], 9), call(6, [1, 2, 3, 4, 5])]}
TREE = {
    "id": "b",
    "requests": [
        call(0, [1, 2]),
        sub_agent(3, 9, call(0, [7]), call(8, [7, 8])),
        call(5, [1, 2, 3]),
        call(20, [1, 2, 3, 4]),
    ],
}
FILES = {"traces/b.json": json.dumps(TREE), "traces/a.json": json.dumps(PLAIN, indent=2)}
FILES |= {"traces/README.md": "# Traces", "traces/._a.json": "\0\5"}


@pytest.fixture
def read(tmp_path):
    def read(*lines, **options):
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
        return read_trace(tmp_path / "trace", **options)

    return read


def packed(path, mode):
    with tarfile.open(path, mode) as archive:
        for name, text in FILES.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def test_a_folder_an_archive_and_json_lines_read_alike(read, tmp_path):
    (tmp_path / "traces").mkdir()
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(name, text)
            (tmp_path / name).write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    archives = [packed(tmp_path / f"tar{kind}", f"w:{kind}") for kind in ("", "gz", "xz")]
    for path in (tmp_path / "traces", tmp_path / "zip", *archives):
        assert read_trace(path) == read(PLAIN, TREE)
    assert len(read(PLAIN, TREE)) == 7


@pytest.mark.parametrize(("kind", "kept"), [("xz", -20), ("gz", -4), ("", 1536 + 200)])
def test_an_archive_that_is_cut_short_is_refused(kind, kept, tmp_path):
    path = packed(tmp_path / "tar", f"w:{kind}")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ReplayError, match="cut short"):
        read_trace(path)


def test_block_ids_mean_nothing_in_another_session(read):
    trace = read(PLAIN, PLAIN | {"id": "z"})
    assert [(each.seconds, each.shared) for each in trace] == [
        *((0, 0), (6, 128 + 9 + 70)),
        *((SESSION_SECONDS, 0), (SESSION_SECONDS + 6, 128 + 9 + 70)),
    ]


def test_a_sub_agent_runs_beside_its_parent_until_the_first_turn_after_its_end(read):
    trace = read(TREE)
    assert [each.cue for each in trace] == [
        Cue(0),
        Cue(0, ((0, 2),), sub_agent=2),
        Cue(0, ((0, 4),)),
        Cue(0, ((1, 7),), sub_agent=2),
        Cue(0, ((2, 14), (3, 8))),
    ]
    scripts = Scripts(trace, Agents(1), Timing())
    ((_, first),) = scripts.start()
    (_, child), (_, second) = scripts.answered(first, 1)
    assert scripts.answered(second, 6) == []
    ((_, last_child),) = scripts.answered(child, 50)
    assert [(at, turn.position) for at, turn in scripts.answered(last_child, 60)] == [(68, 4)]


def test_agentxs_client_sends_chats_of_whole_blocks_and_leaves_long_sessions_out(read):
    first, second = read(PLAIN, keep_replies=False, client=Client(chats=True))
    assert (first.prompt_len, second.shared) == (128 + 10, 128 + 8)
    assert (second.last_message, second.prompt_len) == (136 + 128, 136 + 192 + 10)
    assert len(read(PLAIN, TREE, client=Client(context_length=350))) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"requests": [{"t": 0, "in": "many", "out": 1}]}, r"requests\[0\].in"),
        ({"requests": [{"t": 0, "out": 1}]}, 'needs an "in"'),
        ({"requests": [{"t": 0, "in": 10**9, "out": 1}]}, "4194304"),
        ({"hash_id_scope": "global"}, "hash_id_scope"),
    ],
)
def test_a_broken_session_is_named_by_line_and_cause(change, cause, read):
    with pytest.raises(ReplayError, match=f"line 2: .*{cause}"):
        read(PLAIN, TREE | change)


def row(session, length, **fields):
    return {"session_id": session, "input_length": length, "output_length": 100} | fields


def test_aiperfs_turns_hold_only_their_new_tokens(read):
    rows = [
        row("a", 1000, timestamp=0, hash_ids=[1, 2]),
        row("b", 600, timestamp=5, hash_ids=[1, 3]),
    ]
    rows += [row("a", 50, timestamp=9000, hash_ids=[4]), row("a", 70, timestamp=20_000)]
    found = [(each.prompt_len, each.shared) for each in read(*rows)]
    assert found == [(1000, 0), (600, 512), (1150, 1100), (1320, 1250)]
    assert [e.prompt_len for e in read(*rows[::-1])] == [1000, 600, 1150, 1320]
    assert [each.shared for each in read(*rows, keep_replies=False)] == [0, 512, 1000, 1150]


def test_a_delay_counts_from_the_last_answer(read):
    trace = read(row(7, 1000), row(8, 10), row(7, 50, delay=4000), recorded=Timing(1, 0.01))
    assert [each.seconds for each in trace] == [0, 6, SESSION_SECONDS]
    assert trace[1].cue == Cue(0, ((0, 4),))
    with pytest.raises(ReplayError, match="line 1: delay must be at least 0"):
        read(row(7, 50, delay=-1))


def test_rows_that_repeat_their_history_are_still_whole_prompts(read):
    rows = [
        row("a", 1024, timestamp=0, hash_ids=[1, 2]),
        row("a", 1500, timestamp=9000, hash_ids=[1, 2, 3]),
    ]
    assert [(each.prompt_len, each.shared) for each in read(*rows)] == [(1024, 0), (1500, 1124)]
