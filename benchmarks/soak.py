"""Soak the cache on live servers, and judge every finished reply against transformers.

Up to sixteen clients share a dozen slots, at page sizes 1 and 64, with and without mixed chunks and
the overlap scheduler. They append, regenerate, drop reasoning, fork, abort, hang up and change
salts, while SGLang is made to retract. The slots are counted between waves. SGLang mixes no batch
that returns logprobs, so replies from mixed batches are judged by their greedy tokens.

Exits non-zero on a wrong answer, a leak, a hang or a crash, and when something that the soak is
meant to cause never happened.
"""

import argparse
import json
import math
import sys
from dataclasses import asdict

from tabulate import tabulate
from tqdm import tqdm

from sglang_gdn_cache.harness.command import positive, workspace
from sglang_gdn_cache.harness.models import small_model
from sglang_gdn_cache.harness.reference import Reference
from testbed.soak import CONFIGS, Config, Report, soak


def measure(configs: list[Config], replies: int, seed: int) -> dict[str, Report]:
    each, reports = math.ceil(replies / len(configs)), {}
    with workspace() as folder, tqdm(total=replies, unit="reply", mininterval=10) as bar:
        model = small_model(folder)
        reference = Reference(model)
        for config in configs:
            bar.set_description(str(config))
            with config.server(model, folder) as server:
                report = soak(server, config, reference, each, seed, bar.update)
            reports[str(config)] = report
            for failure in report.failures:
                bar.write(f"FAILED, {config}: {failure}", file=sys.stderr)
    return reports


def table(reports: dict[str, Report]) -> str:
    rows = [
        {"configuration": name, **asdict(report), "failures": len(report.failures)}
        for name, report in reports.items()
    ]
    totals = {
        key: (max if key == "worst_error" else sum)(row[key] for row in rows)
        for key in asdict(Report())
    }
    headers = {key: key.replace("_", " ") for key in rows[0]}
    return tabulate([*rows, {"configuration": "all", **totals}], headers, "github", floatfmt=".0e")


def main() -> int:
    configs = {str(config): config for config in CONFIGS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--replies", type=positive, default=5000, help="over all configurations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=configs, default=list(configs))
    args = parser.parse_args()

    reports = measure([configs[name] for name in args.only], args.replies, args.seed)
    print(json.dumps(reports, indent=2, default=asdict) if args.json else table(reports))
    return 1 if any(report.failures for report in reports.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
