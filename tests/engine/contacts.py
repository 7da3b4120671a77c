"""Watches SGLang's scheduler and the engine call each other, and checks what comes back."""

import inspect
import os
import sys
from collections import defaultdict

import sglang

from sglang_gdn_cache import engine
from tests.races.rig import open_rig, slots, text

_ENGINE, _SGLANG = (os.path.dirname(module.__file__) + os.sep for module in (engine, sglang))
_PLAIN = {"int": int, "bool": bool}


class Contacts:
    def __init__(self):
        self.callers = defaultdict(set)
        """For each function of ours that SGLang called, the names of those that did."""
        self.misfits = set()
        """The methods of SGLang that gave us another type than the one that mypy was shown."""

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
            and not isinstance(value, _promised(frame))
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


def _promised(frame):
    """The type that a method is annotated to return, if that is one of `_PLAIN`."""
    for cls in type(frame.f_locals.get("self")).__mro__:
        method = vars(cls).get(frame.f_code.co_name)
        if inspect.isfunction(method) and inspect.unwrap(method).__code__ is frame.f_code:
            return _PLAIN.get(method.__annotations__.get("return"), object)
    return object
