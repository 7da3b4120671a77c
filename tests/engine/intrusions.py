"""Finds the engine's code inside SGLang by searching for it, without the table of seams."""

import inspect
import json
import os
import sys
from pathlib import Path

import sglang_gdn_cache.engine

FOLDER = "GDN_TEST_INTRUSIONS_FOLDER"
_ENGINE = os.path.dirname(sglang_gdn_cache.engine.__file__)


def intrusions(*objects):
    """Where SGLang's loaded modules, their classes or `objects` hold a function of ours."""
    spaces = {type(each).__name__: each for each in objects}
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and inspect.ismodule(module):
            spaces[name] = module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    spaces[f"{name}.{value.__name__}"] = value
    found = {
        f"{path}.{name}"
        for path, space in spaces.items()
        for name, value in list(vars(space).items())
        if _is_ours(value)
    }
    hooks = sys.modules["sglang.srt.plugins.hook_registry"].HookRegistry._hooks
    return sorted(found | {name for name in hooks if any(_is_ours(f) for _, f, _ in hooks[name])})


def _is_ours(value):
    if type(value) in (classmethod, staticmethod) or type(value).__name__ == "method":
        value = value.__func__
    if type(value) is not type(_is_ours):
        return False
    inner = getattr(value, "__wrapped__", None)
    return value.__code__.co_filename.startswith(_ENGINE) or _is_ours(inner)


def register():
    """A plugin: at a flush, the scheduler and the HTTP process each write what they find."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def write(process, *objects, **facts):
        facts |= {"sglang": sys.modules["sglang"].__file__, "intrusions": intrusions(*objects)}
        Path(os.environ[FOLDER], f"{process}.json").write_text(json.dumps(facts))

    def in_scheduler(scheduler, *_, **__):
        cache = scheduler.tree_cache
        write("scheduler", *cache.components.values(), cache=type(cache).__name__)

    for target, hook in {
        "scheduler.Scheduler": in_scheduler,
        "tokenizer_manager.TokenizerManager": lambda *_, **__: write("http"),
    }.items():
        HookRegistry.register(f"sglang.srt.managers.{target}.flush_cache", hook, HookType.BEFORE)
