import pytest

from sglang_gdn_cache.core.reporting.reasons import INCIDENTAL_TOKENS, Loss, Reason, explain

SLACK = 96


@pytest.mark.parametrize(
    ("kv_matched", "restored", "reason"),
    [
        (0, 0, Reason.NEW_PROMPT),
        (INCIDENTAL_TOKENS - 1, 0, Reason.NEW_PROMPT),
        (INCIDENTAL_TOKENS, 0, Reason.NOT_CHECKPOINTED),
        (500, 500, Reason.HIT),
        (500 + SLACK - 1, 500, Reason.HIT),
        (500 + SLACK, 500, Reason.NOT_CHECKPOINTED),
    ],
)
def test_with_no_record_the_reason_follows_from_the_kv_computed_again(kv_matched, restored, reason):
    assert explain(kv_matched, restored, None, SLACK) == (reason, kv_matched - restored)


@pytest.mark.parametrize("reason", [Reason.EVICTED, Reason.SAVE_SKIPPED])
def test_a_lost_checkpoint_names_the_reason_even_when_its_kv_is_gone(reason):
    assert explain(0, 0, Loss(40, reason), SLACK) == (reason, 40)
    assert explain(100, 100, Loss(900, reason), SLACK) == (reason, 800)


def test_a_checkpoint_lost_just_past_the_restored_one_is_not_blamed():
    loss = Loss(520, Reason.EVICTED)
    assert explain(520, 500, loss, SLACK) == (Reason.HIT, 20)
    assert explain(900, 500, loss, SLACK) == (Reason.NOT_CHECKPOINTED, 400)
