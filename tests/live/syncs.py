"""A plugin that logs each time a scheduler's loop makes the host wait for the device, and why.

A wait is ours if our code makes it, or if any code makes it while we prepare a step, as a slot's
allocation may. SGLang's waits in its own work, which we only wrap, are logged as its own.

A GPU reports them through torch's sync debug mode. On a CPU, every read of a tensor's value counts.
"""

import functools
import os
import sys
import traceback
import warnings
from pathlib import Path

from sglang_gdn_cache.harness.server import has_gpu
from tests.live import faults

OURS, THEIRS = "ours", "sglang's"
FAULTS = "a slot read as it is taken", "a tensor read after a result"

_PACKAGE = "sglang_gdn_cache."
_STAND_INS = f"{_PACKAGE}cpu.", f"{_PACKAGE}kernels.torch_"
_ON_THE_HOST = ".mem_cache.pool_host."
"""Its tensors are the host's, which a CPU cannot tell from a device's."""
_READS = "item", "tolist", "nonzero", "__bool__", "__int__", "__index__", "__float__"
_WARNING = "called a synchronizing"


def log_beside(switch):
    return Path(switch).with_name("syncs")


def found(switch, owner):
    """Where the waits of `owner` were made."""
    lines = (line.partition(": ") for line in log_beside(switch).read_text().splitlines())
    return {place for whose, _, place in lines if whose == owner}


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    faults.register()
    loop = "sglang.srt.managers.scheduler.Scheduler.run_event_loop"
    HookRegistry.register(loop, _watch, HookType.BEFORE)


def _watch(scheduler):
    import torch

    _plant(torch.ones(1, device=scheduler.device))
    if scheduler.device == "cpu":
        for name in _READS:
            _note_calls(torch.Tensor, name)
        return
    # The debug mode does not report these.
    for owner in torch.cuda, torch.cuda.Event:
        _note_calls(owner, "synchronize")
    show = warnings.showwarning

    def note_or_show(message, *more):
        return _note() if _WARNING in str(message) else show(message, *more)

    warnings.showwarning = note_or_show
    warnings.filterwarnings("always", f".*{_WARNING}")
    torch.cuda.set_sync_debug_mode("warn")


def _note_calls(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def noted(*args, **kwargs):
        _note()
        return original(*args, **kwargs)

    setattr(owner, name, noted)


def _note():
    stack = [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_name, line)
        for frame, line in traceback.walk_stack(sys._getframe(2))
    ]
    callers = [each for each in stack if each[0].partition(".")[0] not in ("torch", "warnings")]
    if _ON_THE_HOST in callers[0][0] and not has_gpu():
        return
    if any(module.startswith(_STAND_INS) for module, _, _ in callers):
        return
    own = [each for each in callers if each[0].startswith(_PACKAGE)]
    is_ours = callers[0] in own or any(name == "before_launch" for _, name, _ in own)
    places = dict.fromkeys([callers[0], *own[: int(is_ours)]])
    where = " under ".join(f"{module}.{name}:{line}" for module, name, line in places)
    with log_beside(os.environ[faults.SWITCH]).open("a") as log:
        print(f"{OURS if is_ours else THEIRS}: {where}", file=log)


def _plant(tensor):
    from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
    from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache

    def is_on(fault):
        return Path(os.environ[faults.SWITCH]).read_text() == fault

    def take_and_read(self):
        if is_on(FAULTS[0]):
            tensor.item()
        return take(self)

    def report_or_read(self):
        """The caller, which is the cache's own code, then makes the read itself."""
        return tensor.item if is_on(FAULTS[1]) else report.__get__(self)

    take, PoolAllocator.take = PoolAllocator.take, take_and_read
    report, GdnRadixCache.report_metrics = GdnRadixCache.report_metrics, property(report_or_read)
