import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "script", ["interpreted", pytest.param("interpreted_families", marks=pytest.mark.slow)]
)
def test_stand_ins_match_sglangs_kernels_in_the_triton_interpreter(script):
    # Triton reads the variable as kernels are defined, so this takes a process of its own.
    run = subprocess.run(
        [sys.executable, "-m", f"tests.cpu.{script}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
