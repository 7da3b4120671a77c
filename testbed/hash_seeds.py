"""Runs a function as the ranks of a server do: in processes that hash strings differently."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

_CHILD = """
import pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
with open(sys.argv[1], "wb") as result:
    pickle.dump(function(*arguments), result)
"""


def on_two_ranks(function: Callable[..., object], *arguments: object) -> list[object]:
    return [in_a_process({"PYTHONHASHSEED": seed}, function, *arguments) for seed in "12"]


def in_a_process(
    env: Mapping[str, str], function: Callable[..., object], *arguments: object
) -> object:
    """`function` must be importable from the repository's root."""
    with tempfile.NamedTemporaryFile() as result:
        subprocess.run(
            [sys.executable, "-c", _CHILD, result.name],
            input=pickle.dumps((function, arguments)),
            env={**os.environ, **env},
            cwd=Path(__file__).parents[1],
            check=True,
        )
        return pickle.load(result)
