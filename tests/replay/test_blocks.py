from itertools import takewhile

from sglang_gdn_cache.replay.traces.blocks import BlockRequest, link, prefix_ids
from sglang_gdn_cache.replay.traces.files import read_trace
from sglang_gdn_cache.replay.traces.trace import prompt_tokens


def shared(*requests, keep_replies=True):
    """Requests are (prompt length, output length, block ids), in blocks of 10."""
    records = [BlockRequest(t, n, out, prefix_ids(ids)) for t, (n, out, ids) in enumerate(requests)]
    return [request.shared for request in link(records, 10, keep_replies)]


def common(one, other):
    return len([*takewhile(bool, map(int.__eq__, one, other))])


def test_the_next_turn_contains_the_prompt_and_the_reply():
    turns = (25, 8, [1, 2, 3]), (40, 1, [1, 2, 4, 5])
    assert shared(*turns) == [0, 33]
    assert shared(*turns, keep_replies=False) == [0, 25]


def test_a_turn_too_short_for_the_reply_contains_the_prompt_alone():
    assert shared((25, 8, [1, 2, 3]), (30, 1, [1, 2, 4])) == [0, 25]


def test_a_fork_shares_whole_blocks():
    assert shared((35, 1, [1, 2, 3, 4]), (50, 1, [1, 2, 7, 8, 9])) == [0, 20]


def test_a_short_prompt_does_not_lend_its_reply_to_every_user_of_the_system_prompt():
    assert shared((30, 1, [1, 2, 3]), (15, 3, [1, 4]), (30, 1, [1, 5, 6])) == [0, 10, 10]


def test_an_equal_block_after_a_different_one_is_not_shared():
    assert shared((20, 1, [1, 2]), (20, 1, [3, 2])) == [0, 0]


def test_tokens_share_exactly_what_the_trace_says(chat_file):
    trace, earlier = read_trace(chat_file)[:30], []
    for index, request in enumerate(trace):
        prompt = prompt_tokens(trace, index).tolist()
        assert len(prompt) == request.prompt_len
        longest = max((common(prompt, e) for e in earlier), default=0)
        assert longest == request.shared
        earlier.append(prompt + [index] * request.output_len)
