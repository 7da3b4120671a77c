"""Watches SGLang's scheduler and the engine call each other, and checks what comes back."""

import inspect
import os
import sys
import types
import typing
from collections import defaultdict
from collections.abc import Sequence

import sglang
import torch

from sglang_gdn_cache import engine
from sglang_gdn_cache.engine.seams.shapes import SHAPES
from tests.races.rig import open_rig, slots, text

_ENGINE, _SGLANG = (os.path.dirname(module.__file__) + os.sep for module in (engine, sglang))
_NAMES = {"Tensor": torch.Tensor, "array": list, "ProcessGroup": object}


class Contacts:
    def __init__(self):
        self.callers = defaultdict(set)
        """For each function of ours that SGLang called, the names of those that did."""
        self.misfits = set()
        """The methods of SGLang that gave us something other than their shape promises."""
        self._returns = dict(_promised_returns())

    def __call__(self, frame, event, value):
        if event not in ("call", "return") or frame.f_back is None:
            return
        code, caller = frame.f_code, frame.f_back.f_code
        if event == "call":
            if code.co_filename.startswith(_ENGINE) and caller.co_filename.startswith(_SGLANG):
                wrapped = frame.f_locals["original"] if code.co_name == "wrapper" else None
                self.callers[wrapped.__name__ if wrapped else code.co_name].add(caller.co_name)
        elif (
            caller.co_filename.startswith(_ENGINE)
            and code.co_filename.startswith(_SGLANG)
            and not code.co_flags & inspect.CO_GENERATOR
            and code.co_name in self._returns
            and not any(_fits(value, hint) for hint in self._returns[code.co_name])
        ):
            self.misfits.add(code.co_name)


def watch():
    """The contacts of traffic that is chunked, hits, forks and evicts, and why it stopped early."""
    contacts, failures = Contacts(), []
    flags = slots(3) | {"chunked_prefill_size": 128, "max_total_tokens": 768, "context_length": 700}
    sys.setprofile(contacts)
    try:
        with open_rig(checked=False, **flags) as rig:
            rig.ask(rig.next_turn(rig.ask(text(300), new_tokens=3)))
            for seed in range(1, 5):
                rig.submit(text(200, seed), new_tokens=3)
            rig.drain()
            rig.flush()
    except Exception as error:
        failures.append(f"the traffic stops with {error!r}")  # A changed contact may be the cause.
    finally:
        sys.setprofile(None)
    return contacts, failures


def _promised_returns():
    """By name, since the object at hand may be of a subclass that overrides the method."""
    found = defaultdict(list)
    for protocol in SHAPES:
        for name, member in vars(protocol).items():
            if inspect.isfunction(member) and member.__module__ == protocol.__module__:
                hint = typing.get_type_hints(member, localns=_NAMES)["return"]
                found[name].append(object if hint is type(None) else hint)
    return found.items()


def _fits(value, hint):
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if hint in SHAPES or (getattr(hint, "_is_protocol", False) and not parts):
        members = {*hint.__annotations__, *(n for n in vars(hint) if not n.startswith("_"))}
        return all(hasattr(value, name) for name in members)
    if not isinstance(value, kind):
        return False
    return kind not in (Sequence, list) or all(_fits(item, parts[0]) for item in value)
