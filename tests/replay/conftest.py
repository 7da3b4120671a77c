import json
import random

import pytest


@pytest.fixture(scope="session")
def chat_lines():
    """Mooncake lines: overlapping conversations after one system prompt, in blocks of 512."""
    rng, fresh = random.Random(0), iter(range(1, 10**6))
    records = []
    for _ in range(40):
        timestamp, length, ids = rng.randrange(200_000), 512, [0]
        for _ in range(rng.choice([1, 1, 2, 4, 6])):
            ids = ids[: length // 512]
            length += rng.randrange(1100, 7000)
            ids += [next(fresh) for _ in range(-(-length // 512) - len(ids))]
            output = rng.randrange(1, 400)
            records.append(
                dict(timestamp=timestamp, input_length=length, output_length=output, hash_ids=ids)
            )
            timestamp += rng.randrange(8000, 40_000)
    return [json.dumps(record) for record in sorted(records, key=lambda r: r["timestamp"])]


@pytest.fixture(scope="session")
def chat_file(chat_lines, tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "chat.jsonl"
    path.write_text("\n".join(chat_lines) + "\n")
    return path
