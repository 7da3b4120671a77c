"""Make a coding trace, in Mooncake's format, from callanjfox/kv-cache-tester's traces/ folder.

A file there is one conversation. Its `requests` have `t` (seconds from its start), `in`, `out` and
`hash_ids`, one for each full block of `block_size` tokens, which mean nothing in another file. The
trace goes to standard output.

The coding trace of docs/benchmarks.md has 297 conversations, whose starts are spread at random over
four hours, each truncated at 200,000 tokens. This script follows the same rules, but chooses other
conversations and starts. It has not been run on that repository.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from sglang_gdn_cache.cli.values import count
from sglang_gdn_cache.replay import LFS_ADVICE, LFS_POINTER

BLOCK = 512


def turns_of(conversation: dict, max_tokens: int) -> Iterator[dict]:
    """Yield the main agent's requests until one is too long, and a repeated prompt only once."""
    requests = [each for each in conversation["requests"] if each.get("type") != "subagent"]
    for request, later in zip_longest(requests, requests[1:]):
        if request["in"] > max_tokens:
            return
        repeated = later and all(later[key] == request[key] for key in ("in", "hash_ids"))
        if request["in"] and not repeated:
            yield request


def lines_of(conversation: dict, start: float, first_id: int, max_tokens: int) -> Iterator[dict]:
    size = conversation["block_size"]
    if BLOCK % size:
        raise ValueError(f"its block_size of {size} does not divide {BLOCK}")
    ids: dict[tuple, int] = {}
    for request in turns_of(conversation, max_tokens):
        blocks, length = [-1], request["in"]
        if len(request["hash_ids"]) < length // size:
            raise ValueError(f"the request at t={request['t']} has too few hash_ids")
        for at in range(0, length, BLOCK):
            end = min(at + BLOCK, length)
            key = blocks[-1], end, *request["hash_ids"][at // size : end // size]
            blocks.append(ids.setdefault(key, first_id + len(ids)))
        yield {
            "timestamp": round((start + request["t"]) * 1000),
            "input_length": length,
            "output_length": request["out"],
            "hash_ids": blocks[1:],
        }


def convert(files: list[Path], seconds: float, max_tokens: int, seed: int) -> list[dict]:
    """Return a trace of `seconds`, within which the conversations start at random times."""
    rng, lines, first_id = random.Random(seed), [], 0
    for file in files:
        try:
            if (data := file.read_bytes()).startswith(LFS_POINTER):
                raise ValueError(LFS_ADVICE)
            found = list(lines_of(json.loads(data), rng.uniform(0, seconds), first_id, max_tokens))
        except KeyError as error:
            sys.exit(f"{file}: the field {error} is missing")
        except (OSError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
            sys.exit(f"{file}: {error}")
        first_id = max((max(line["hash_ids"]) + 1 for line in found), default=first_id)
        lines += [line for line in found if line["timestamp"] <= seconds * 1000]
    return sorted(lines, key=lambda line: line["timestamp"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conversations", type=count, default=300, help="take the first this many")
    parser.add_argument("--hours", type=count, default=4)
    parser.add_argument("--max-tokens", type=count, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (files := sorted(args.folder.glob("*.json"))[: args.conversations]):
        parser.error(f"{args.folder} has no .json files")
    for line in convert(files, args.hours * 3600, args.max_tokens, args.seed):
        print(json.dumps(line))


if __name__ == "__main__":
    main()
