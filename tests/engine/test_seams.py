"""The seams' declarations, against SGLang and against what the engine really does."""

import inspect
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_gdn_cache import engine
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.scheduler import startup
from sglang_gdn_cache.engine.scheduler.fences import Fences
from sglang_gdn_cache.engine.seams import Seam, Use
from tests.engine import contact_search
from tests.engine.intrusions import intrusions

PACKAGE = Path(engine.__file__).parents[1]
RUN_BATCH = "sglang.srt.managers.scheduler.Scheduler.run_batch"

PLANTED_IN = "sglang_gdn_cache.engine.scheduler.tiers.cache"
# Real members of SGLang's. We have a `_pools` and a `tokens` of our own too.
PLANTED = """

from sglang.srt.mem_cache.unified_radix_cache import _OngoingPrefetch

def planted(cache: TieredCache, req: Req, params: MatchPrefixParams, anything: Any) -> None:
    cache._evict_units(KV)
    getattr(req, "_think_end_matcher")
    req.kv.kv_committed_len += 1
    cache.ongoing_load_back[0] = anything
    params.req = req
    anything.tokens = anything._pools
"""
PLANTED_NAMES = {
    "_OngoingPrefetch",
    "_evict_units",
    "_think_end_matcher",
    "kv_committed_len",
    "ongoing_load_back",
    "req",
    "tokens",
    "_pools",
}


def declared(*uses, table=None):
    return [seam for seam in table or seams.table() if seam.use in uses]


@pytest.fixture(scope="module")
def accesses():
    """One run of mypy serves every test, so it sees the planted code too."""
    return contact_search.accesses((PLANTED_IN, PLANTED))


def undeclared(accesses, table):
    """The contacts that the engine's code makes, and `table` lacks."""
    names = defaultdict(set)
    for seam in declared(Use.OVERRIDDEN, Use.WRITTEN, Use.PRIVATE, table=table):
        names[seam.use].add(accesses.definition(seam.owner, seam.name))
    # A private name needs no second declaration where it is overridden or written.
    names[Use.PRIVATE] |= names[Use.OVERRIDDEN] | names[Use.WRITTEN]
    found = set().union(*accesses.found.values())
    missing = {target.rpartition(".")[2] for use, target in found if target not in names[use]}
    marked = {(seam.site, seam.name) for seam in table if seam.use is Use.OVERRIDDEN}
    return missing | {name for _, name in contact_search.overrides() - marked}


def without(seam):
    """The table after the deletion of a declaration. A subclass inherits its base's overrides."""
    if seam.use is Use.OVERRIDDEN:
        return [s for s in seams.table() if (s.use, s.site) != (seam.use, seam.site)]
    return [s for s in seams.table() if s is not seam]


def test_sglang_fits_every_seam():
    assert seams.mismatches() == []


def test_every_seam_gives_its_reason():
    assert [seam.target for seam in seams.table() if not seam.reason] == []


def test_no_contact_is_declared_twice():
    """The one exception is a function that we wrap, and also call for a guess."""
    uses = Use.WRAPPED, Use.WRITTEN, Use.PRIVATE
    counts = Counter(seam.target for seam in declared(*uses))
    twice = {name.rpartition(".")[2]: n for name, n in counts.items() if n > 1}
    assert twice == {"_maybe_namespace_elastic_radix_cache": 2}


@pytest.mark.heavy
def test_the_only_undeclared_contacts_are_the_planted_ones(accesses):
    assert undeclared(accesses, seams.table()) == PLANTED_NAMES


@pytest.mark.heavy
def test_each_declaration_is_missed_if_it_is_deleted(accesses):
    """So none is stale either. A wrapper's declaration is what installs it: see the next test."""
    unmissed = [
        seam.target
        for seam in declared(Use.OVERRIDDEN, Use.WRITTEN, Use.PRIVATE)
        if undeclared(accesses, without(seam)) == PLANTED_NAMES
    ]
    assert unmissed == []


def test_the_page_on_seams_names_each_function_that_is_wrapped_and_no_other():
    """The page is the second record by which a deleted `@wraps` is missed."""
    page = (PACKAGE.parent / "docs" / "internals" / "seams.md").read_text()
    rows = page.partition("## What is wrapped")[2].partition("\n## ")[0].splitlines()
    cells = (row.split("|")[1:3] for row in rows if row.startswith("| `"))
    listed = [(o.strip(" `"), n.strip(" `")) for o, names in cells for n in names.split(",")]
    assert sorted(listed) == sorted(tuple(s.target.split(".")[-2:]) for s in declared(Use.WRAPPED))


def test_installing_wraps_the_declared_functions_and_nothing_else():
    load_plugins()
    seams.install()
    seams.install()
    assert intrusions() == sorted(seam.target for seam in declared(Use.WRAPPED))
    assert not Scheduler.run_batch.__wrapped__.__code__.co_filename.startswith(str(PACKAGE))
    assert seams.not_in_force() == seams.mismatches() == []


def test_the_search_for_our_code_sees_a_method_replaced_on_one_object():
    component = SimpleNamespace(free=Fences().before_copy)
    assert "SimpleNamespace.free" in intrusions(component)


def test_a_field_is_found_on_its_own_class_only():
    def mismatch(name):
        return seams.mismatch(Seam(Use.WRITTEN, Scheduler, name, site=None))

    assert (mismatch("schedule_stream"), mismatch("_fenced_write_acks")) == (None, "is missing")


class TestAnotherPlugin:
    @pytest.fixture
    def add_hook(self, monkeypatch):
        seams.install()
        monkeypatch.setattr(Scheduler, "run_batch", Scheduler.run_batch)
        monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
        monkeypatch.setattr(HookRegistry, "_patched", set())

        def add(kind):
            HookRegistry.register(RUN_BATCH, lambda *_, **__: None, kind)
            HookRegistry.apply_hooks()

        return add

    def test_may_wrap_our_wrapper(self, add_hook):
        add_hook(HookType.BEFORE)
        assert seams.not_in_force() == seams.mismatches() == []

    def test_stops_the_server_if_it_replaces_our_wrapper(self, add_hook):
        add_hook(HookType.REPLACE)
        with pytest.raises(RuntimeError, match=f"did not take hold: {RUN_BATCH}\\. Another"):
            startup.build_cache(None)

    def test_stops_the_server_if_it_assigns_over_our_wrapper(self, add_hook):
        Scheduler.run_batch = inspect.unwrap(Scheduler.run_batch)
        with pytest.raises(RuntimeError, match=f"did not take hold: {RUN_BATCH}\\. Another"):
            startup.build_cache(None)
