"""Code that runs inside a server under test, as a plugin that only this server finds."""

import os
import sys
from pathlib import Path

from sglang_gdn_cache.harness.server import Server

_MIXED_STEP = "probe: a mixed step"


def plugin_env(folder: Path, entry_point: str, group: str = "sglang.srt.plugins") -> dict[str, str]:
    """The environment in which SGLang loads "module:function", for a module in reach."""
    info = folder / "gdn_cache_probe-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gdn-cache-probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nprobe = {entry_point}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def log_mixed_steps() -> None:
    """A plugin. SGLang has no log line or metric for a step that mixes prefill and decode."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(
        "sglang.srt.managers.schedule_batch.ScheduleBatch.mix_with_running",
        lambda *_, **__: print(_MIXED_STEP, file=sys.stderr, flush=True),
        HookType.BEFORE,
    )


def cut_prefills() -> None:
    """A plugin. It has a gated-delta-net model's prefills cut, as another model's are."""
    from sglang_gdn_cache.engine.launch import prefill

    prefill.cuts = lambda _: True


def mixed_steps(server: Server) -> int:
    """How many mixed steps a server with the plugin `log_mixed_steps` has run."""
    return server.log.read_text(errors="replace").count(_MIXED_STEP)
