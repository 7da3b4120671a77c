"""Tools for the prefix cache for hybrid linear-attention models in SGLang."""

import argparse
from collections.abc import Sequence

from sglang_gdn_cache.cli import demo, doctor, explain, fit, replay, verify

# Each has a docstring, `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = (demo, replay, fit, verify, explain, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sglang-gdn-cache", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        about = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=about.partition("\n")[0], description=about
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return int(args.run(args))
