"""Time a running, idle SGLang server, and print the costs that `replay --costs` takes."""

import argparse
import json
import sys

from sglang_gdn_cache.cli.remote import base_url
from sglang_gdn_cache.cli.values import count
from sglang_gdn_cache.replay import ReplayError

_LEAST_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", help="the server, as HOST:PORT or a URL")
    add("--tokens", type=count, default=32768, help="the longest prompt (default: %(default)s)")
    add("--batch", type=count, default=8, help="the most requests at once (default: %(default)s)")
    add(
        "--chunked-prefill-size",
        type=count,
        default=8192,
        help="the value that the server was started with (default: %(default)s)",
    )
    add("--api-key", help="the server's API key, if it has one")


def run(args: argparse.Namespace) -> int:
    from sglang_gdn_cache.replay.fit import Probe, fit
    from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS

    try:
        if not _LEAST_TOKENS <= args.tokens <= MAX_REQUEST_TOKENS // args.batch:
            raise ReplayError(
                f"--tokens must be at least {_LEAST_TOKENS}, and at most "
                f"{MAX_REQUEST_TOKENS:,} over --batch."
            )
        probe = Probe(base_url(args.url), args.api_key)
        costs = fit(probe, args.tokens, args.batch, args.chunked_prefill_size)
    except ReplayError as error:
        print(f"sglang-gdn-cache fit: {error}", file=sys.stderr)
        return 2
    print(json.dumps(costs.to_json(), indent=2))
    return 0
