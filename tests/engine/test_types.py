"""mypy reads enough of SGLang to catch a misspelt member of its objects."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

TYPOS = {
    "seams/check.py": ["seam.owner"],
    "launch/facts.py": ["self.model.is_hybrid_swa"],
    "launch/modes.py": ["launch.args.enable_mixed_chunk", "envs.SGLANG_RUST_SERVER"],
    "launch/resolution.py": ["args.speculative_algorithm"],
    "frontend/hints.py": ["req.origin_input_ids"],
    "frontend/rendering.py": ["internal.input_ids"],
    "frontend/markers.py": ["tokenizer.all_special_ids"],
    "hooks/generation.py": ["manager.elastic_worker_count", "obj.routed_dp_rank"],
    "hooks/scheduler.py": ["scheduler.forward_stream"],
    "scheduler/startup.py": ["ctx.is_hybrid_ssm"],
    "scheduler/requests.py": ["sampling.max_new_tokens"],
    "scheduler/tiers/cache.py": ["operation.storage_start"],
}


@pytest.mark.slow
def test_mypy_catches_a_typo_in_each_folder(tmp_path):
    package = shutil.copytree(ROOT / "sglang_gdn_cache", tmp_path / "sglang_gdn_cache")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    engine = package / "engine"
    folders = {path.parent.name for path in engine.glob("*/__init__.py")}
    assert folders <= {name.partition("/")[0] for name in TYPOS}
    for name, expressions in TYPOS.items():
        source = (engine / name).read_text()
        for expression in expressions:
            source = source.replace(expression, f"{expression}x")
        (engine / name).write_text(source)

    done = subprocess.run(
        [sys.executable, "-m", "mypy"], cwd=tmp_path, capture_output=True, text=True
    )
    missed = [
        (name, expression)
        for name, expressions in TYPOS.items()
        for expression in expressions
        if not any(
            f"engine/{name}:" in line and f'attribute "{expression.rpartition(".")[2]}x"' in line
            for line in done.stdout.splitlines()
        )
    ]
    assert missed == [], done.stdout
