"""Measure the cost of one more checkpoint inside a prefill, as a snapshot and as a cut.

A live server prefills 1,024 tokens with and without a hint inside them, and the extra time is given
in tokens of prefill. A cut pays at its first hit if its checkpoint saves more tokens than it costs,
so its figure is the least sensible --gdn-cache-split-tokens, whose default is 128. Only models with
KDA or Mamba2 layers cut in production. Flags after `--` go to the server.
"""

import argparse
import json
import random
import statistics
import time
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate
from tqdm import trange

from sglang_gdn_cache.harness.client import random_tokens
from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.contestants import OURS
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.server import Server, ServerError
from testbed.probes import plugin_env

LENGTH = 1024
# Off the snapshot grid, so that a hint here takes a cut.
DEPTH = 500
KINDS = ("whole", "hinted", "hit")


def timed(server: Server, prompt: list[int], **sampling) -> tuple[float, int]:
    start = time.perf_counter()
    reply = server.generate(prompt, 1, logprobs=False, sampling=sampling)
    return 1e3 * (time.perf_counter() - start), reply["meta_info"]["cached_tokens"]


def one_round(server: Server, rng: random.Random) -> dict[str, float]:
    server.flush()
    whole, hinted, other = (random_tokens(rng, LENGTH) for _ in range(3))
    hint = {"custom_params": {"gdn_checkpoints": [DEPTH]}}
    cold = [("whole", whole, {}), ("hinted", hinted, hint)]
    times = {kind: timed(server, prompt, **more)[0] for kind, prompt, more in rng.sample(cold, 2)}
    times["hit"], cached = timed(server, hinted[:DEPTH] + other[DEPTH:])
    if not cached:
        raise ServerError("The hint left no checkpoint.")
    extra, saved = times["hinted"] - times["whole"], times["whole"] - times["hit"]
    return times | {"extra": extra, "saved_per_token": saved / cached}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--model-path", help="default: the wide generated model, on the CPU")
    parser.add_argument("--rounds", type=positive, default=100)
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    args = parser.parse_args()

    rng = random.Random(0)
    with workspace() as folder:
        model = args.model_path or small_model(folder, "qwen3_5_wide")
        results = []
        cutting = replace(OURS, env=plugin_env(Path(folder), "testbed.probes:cut_prefills"))
        for way, contestant in {"snapshot": OURS, "cut": cutting}.items():
            with contestant.server(model, *args.flags) as server:
                one_round(server, rng)
                rounds = [one_round(server, rng) for _ in trange(args.rounds, disable=None)]
            median = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
            results.append({"way": way} | {f"{kind}_ms": median[kind] for kind in KINDS})
            results[-1]["break_even_tokens"] = median["extra"] / median["saved_per_token"]
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print(tabulate(results, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
