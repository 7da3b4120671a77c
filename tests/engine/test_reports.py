"""The reason that a request's report gives, on SGLang's real tree."""

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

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
