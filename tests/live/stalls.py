"""A plugin that holds a prefill server at a named stage, for as long as a file says so."""

import contextlib
import os
import time
from pathlib import Path

FOLDER = "GDN_TEST_STALLS_FOLDER"


class Stalls:
    def __init__(self, folder):
        self._folder = folder

    @contextlib.contextmanager
    def fault(self, name):
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink()

    @contextlib.contextmanager
    def at(self, stage):
        """Yields a function that returns once the server has come to `stage`."""
        (reached := self._folder / "reached").unlink(missing_ok=True)

        def wait():
            deadline = time.monotonic() + 60
            while not reached.exists():
                assert time.monotonic() < deadline, f"the server never came to its {stage}"
                time.sleep(0.01)

        with self.fault(stage):
            yield wait


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from sglang_gdn_cache.core.manager import Manager

    folder = Path(os.environ[FOLDER])

    def stall(stage):
        while (folder / stage).exists():
            (folder / "reached").touch()
            time.sleep(0.01)

    def before_batch(scheduler, batch, *_):
        if batch.prefix_lens[0]:
            stall("last chunk" if batch.chunked_req is None else "chunk")

    def computed(self, request, up_to):
        sound(self, request, up_to)
        if up_to == request.prefill_end == 200 and (folder / "released early").exists():
            self.steps.release(request)

    sound, Manager.computed = Manager.computed, computed
    for target, hook in (
        ("managers.scheduler.Scheduler.run_batch", before_batch),
        (
            "disaggregation.mooncake.conn.MooncakeKVManager._send_mamba_state",
            lambda *_, **__: stall("transfer"),
        ),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.BEFORE)
