"""The reason that a request's report gives, on SGLang's real tree."""

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from sglang_gdn_cache.core.reporting.reasons import Reason
from tests.races.rig import open_rig, slots, text


def test_a_report_tells_a_new_prompt_from_a_hit_and_from_an_unsaved_branch():
    with open_rig() as rig:
        assert rig.report(text(600)) == (0, 0, "new_prompt")
        assert rig.report(text(600)) == (599, 584, "hit", "device")
        assert rig.report(text(300) + text(50, seed=1)) == (300, 0, "not_checkpointed")


def test_a_report_names_an_eviction_that_took_the_kv_too():
    with open_rig() as rig:
        rig.ask(text(600))
        rig.cache.evict(EvictParams(num_tokens=600))
        assert rig.report(text(600)) == (0, 0, "evicted")


def test_a_report_names_a_skipped_save():
    with open_rig(page_size=16, **slots(2)) as rig:
        rig.submit(text(600, seed=1))
        rig.ask(text(600))
        assert rig.report(text(600)) == (592, 0, "save_skipped")


def test_what_separate_keys_cost_is_counted_and_not_told():
    with open_rig() as rig:
        for key in "abc":
            req = rig.ask(text(1000) + text(50, key), extra_key=key, cache_salt="salt")
            assert req.gdn.report_json() == {"kv_matched": 0, "restored": 0, "reason": "new_prompt"}
        rig.ask(text(1000), extra_key="d", cache_salt="another")
        assert rig.core.stats.requests[Reason.OTHER_KEY] == 2
        assert 1800 < rig.core.stats.tokens_lost[Reason.OTHER_KEY] <= 2000


def test_the_evidence_of_an_eviction_keeps_no_long_salt():
    with open_rig() as rig:
        salt = "s" * 500_000
        rig.ask(text(600), cache_salt=salt)
        (namespace,) = {e.signature.prefix.namespace for e in rig.core.catalog.entries.values()}
        assert len(repr(namespace)) < 100
        rig.cache.evict(EvictParams(num_tokens=600))
        reasons = [
            rig.ask(text(600), cache_salt=s).gdn.report_json()["reason"] for s in (salt + "!", salt)
        ]
        assert reasons == ["new_prompt", "evicted"]
