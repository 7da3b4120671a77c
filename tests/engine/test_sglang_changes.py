"""A change to SGLang at a seam is noticed: at start-up if it can be, or else here."""

import inspect
import re
import textwrap

import pytest
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.engine.scheduler import startup
from tests.engine.contacts import watch

_ADMIT = "_get_new_batch_prefill_raw"
CALLERS = {
    "get_output_streamer_class": "init_output_streamer",
    "build_additional_customized_info": "_stream_output_generation",
    "_maybe_namespace_elastic_radix_cache": "_handle_generate_request",
    "get_prefill_adder_class": _ADMIT,
    "budget_state": _ADMIT,
    "add_one_req": _ADMIT,
    "batch_is_full_after_rejection": _ADMIT,
    "floor_chunked_tokens": "_add_chunked_req",
    "_state_slots_for_req": "_add_chunked_req _prefill_charge",
    "_mamba_branch_cut": "_add_chunked_req _select_prefill_admission",
    "_mamba_radix_cache_v2_req_prepare_for_extend": "prepare_for_extend",
    "run_batch": "event_loop_overlap",
    "process_batch_result": "pop_and_process",
    "reset": "flush_cache",
    "has_pinned_device_slots": "__init__",
    "match_prefix": "match_kv_cache",
    "lock": "_checkpoint_into_tree _commit_prefill_admission _lock_node",
    "inc_lock_ref": "lock",
    "dec_lock_ref": "unlock",
    "lease_checkpoint_state_slots": "process_batch_result_prefill",
    "checkpoint_into_tree": "checkpoint",
    "prepare_for_caching_req": "_checkpoint_into_tree",
    "cleanup_after_caching_req": "_checkpoint_into_tree",
    "claim_kv_row": "release_kv_cache",
    "on_release": "release_kv_cache",
    "_apply_cache_action": "_apply_cache_actions",
    "_evict_components": "_evict",
    "freed_by_tree": "apply_component_action",
}
"""What SGLang must go on calling, and from where. Live tests reach the frontend and the layers."""


def changes():
    contacts, failures = watch()
    failures += [f"{name} returns another shape" for name in sorted(contacts.misfits)]
    return failures + [
        f"{caller} no longer calls {name}"
        for name, callers in CALLERS.items()
        for caller in sorted(set(callers.split()) - contacts.callers[name])
    ]


def rewritten(owner, name, old, new):
    """Plants a release in which the source of one method differs."""

    def plant(monkeypatch):
        function = inspect.unwrap(getattr(owner, name))
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        source = "from __future__ import annotations\n" + source.replace(old, new)
        space = dict(function.__globals__)
        exec(compile(source, function.__code__.co_filename, "exec"), space)
        for part in "__code__", "__defaults__", "__kwdefaults__":
            monkeypatch.setattr(function, part, getattr(inspect.unwrap(space[name]), part))

    return plant


def rename_a_method(monkeypatch):
    method = PrefillAdder._mamba_branch_cut
    monkeypatch.setattr(PrefillAdder, "_branch_cut", method, raising=False)
    monkeypatch.delattr(PrefillAdder, "_mamba_branch_cut")


def rename_a_field(monkeypatch):
    for method in filter(inspect.isfunction, vars(UnifiedRadixCache).values()):
        function = inspect.unwrap(method)
        names = tuple(n.replace("_fenced_write_acks", "_acks") for n in function.__code__.co_names)
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=names))


def make_a_method_a_property(monkeypatch):
    monkeypatch.setattr(PrefillAdder, "add_one_req", property())


AT_START_UP = {
    "a renamed method": (rename_a_method, "_mamba_branch_cut is missing"),
    "a renamed field": (rename_a_field, "_fenced_write_acks is missing"),
    "a method made a property": (make_a_method_a_property, "add_one_req is no longer a function"),
    "a parameter that changes its kind": (
        rewritten(PrefillAdder, "_state_slots_for_req", "*, include", "include"),
        "takes (req, include_host_hit=False), not (req, *, include_host_hit=False)",
    ),
    "a new parameter": (
        rewritten(UnifiedRadixCache, "claim_kv_row", "req: Req", "req: Req, force=False"),
        "claim_kv_row takes (req, force=False), not (req)",
    ),
    "a changed default of an override": (
        rewritten(UnifiedRadixCache, "dec_lock_ref", "bool = False", "bool = True"),
        "skip_swa=True), not",
    ),
    "a renamed parameter of a wrapped function": (
        rewritten(Scheduler, "process_batch_result", "batch: ScheduleBatch", "step: ScheduleBatch"),
        "process_batch_result takes (step, result), not (batch, result)",
    ),
}

IN_TRAFFIC = {
    "a number made a tensor": (
        rewritten(
            UnifiedRadixCache, "mamba_evictable_size", "return ", "return torch.tensor(0) + "
        ),
        "mamba_evictable_size returns another shape",
    ),
    "a flag made a container": (
        rewritten(
            UnifiedRadixCache, "claim_kv_row", "self.session.try_cache_finished_req(req)", "[]"
        ),
        "claim_kv_row returns another shape",
    ),
    "a call that passes our override by": (
        rewritten(
            UnifiedRadixCache,
            "_evict",
            "self._evict_components(",
            "UnifiedRadixCache._evict_components(self,",
        ),
        "_evict no longer calls _evict_components",
    ),
    "one call of two that is dropped": (
        rewritten(
            PrefillAdder, "_select_prefill_admission", "if not has_chunked_req:", "if False:"
        ),
        "_select_prefill_admission no longer calls _mamba_branch_cut",
    ),
}


def test_this_sglang_calls_and_answers_as_expected():
    assert changes() == []


@pytest.mark.parametrize("change", AT_START_UP)
def test_a_changed_name_or_parameter_stops_the_server(change, monkeypatch):
    plant, complaint = AT_START_UP[change]
    plant(monkeypatch)
    with pytest.raises(ValueError, match=re.escape(complaint)):
        startup.build_cache(None)


@pytest.mark.parametrize("change", IN_TRAFFIC)
def test_a_changed_result_or_call_site_shows_in_traffic(change, monkeypatch):
    plant, complaint = IN_TRAFFIC[change]
    plant(monkeypatch)
    assert complaint in changes()
