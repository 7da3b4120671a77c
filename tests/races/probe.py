"""A plugin that has a live server's scheduler write its device calls to a file."""

import os
import pickle
from contextlib import suppress

VARIABLE = "GDN_TEST_CALLS_FILE"


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler.run_event_loop"
    HookRegistry.register(target, _recorded, HookType.AROUND)


def _recorded(run_event_loop, scheduler):
    from tests.races.calls import HostWait
    from tests.races.recorder import Recorder

    if not scheduler.pp_group.is_first_rank:
        return run_event_loop(scheduler)
    calls = []

    def emit(call):
        calls.append(call)
        if isinstance(call, HostWait):
            file.write(pickle.dumps(calls))
            calls.clear()

    with open(os.environ[VARIABLE], "wb", 0) as file, Recorder(scheduler, emit).attached():
        run_event_loop(scheduler)


def read(path):
    calls = []
    with path.open("rb") as file, suppress(EOFError):
        while True:
            calls += pickle.load(file)
    return calls
