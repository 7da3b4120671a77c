"""A request's report: how much of its prompt was reused, and why no more was."""

from typing import NamedTuple

from sglang_gdn_cache.core.placement.exact import Placement
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason, Tier, explain
from sglang_gdn_cache.core.reporting.repeats import LEAST_REPEATED, Repeat, Repeats
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Request

# Less repetition than this share of a prompt is not worth a report.
_LEAST_SHARE = 1 / 8


class Report(NamedTuple):
    kv_matched: int
    restored: int
    reason: Reason
    repeat: Repeat | None = None
    tier: Tier | None = None
    """Where the restored checkpoint came from."""
    lost_in: Tier | None = None

    def as_json(self) -> dict[str, int | str]:
        fields: dict[str, int | str] = {"kv_matched": self.kv_matched, "restored": self.restored}
        fields["reason"] = self.reason.value
        if self.tier is not None:
            fields["tier"] = self.tier.value
        if self.lost_in is not None:
            fields["lost_in"] = self.lost_in.value
        if self.repeat is not None:
            fields |= {"parted_at": self.repeat.parted_at, "repeated": self.repeat.tokens}
        return fields


def report(
    request: Request,
    restored: int,
    tier: Tier,
    left_below: Loss | None,
    placement: Placement,
    evidence: Evidence,
    repeats: Repeats | None,
    stats: Stats,
) -> Report:
    """Count a request under the cause that cost it the most tokens, and write its report.

    Repetition is found by comparing clients' texts, and would let one client guess another's. So
    the counts have all of it, and a report only what comes from the request's own salt.
    """
    kv_matched = max(request.kv_matched, restored)
    loss = evidence.deepest(request, restored, request.match_limit)
    if left_below is not None and left_below.depth - restored >= placement.slack:
        loss = left_below._replace(depth=max(left_below.depth, loss.depth if loss else 0))
    reason, lost = explain(kv_matched, restored, loss, placement.slack)
    known, (key, salt) = restored + lost, request.namespace
    tenant = request.adapter, salt
    seen = repeats.observe(request.tokens, tenant, known, key) if repeats else Repeat(known)
    repeat, losses = None, {reason: lost}
    if _is_capped(request, kv_matched, reason, placement):
        reason = Reason.PROMPT_LOGPROBS
        losses = {reason: seen.parted_at - restored}
    elif seen.other_key and seen.parted_at - known >= LEAST_REPEATED:
        losses[Reason.OTHER_KEY] = seen.parted_at - known
    elif seen.tokens >= max(LEAST_REPEATED, _LEAST_SHARE * request.prompt_length):
        losses[Reason.VARIES_EARLY] = seen.tokens
        repeat = seen if request.is_salted and not seen.other_key else None
    worst = reason
    for cause, tokens in losses.items():
        stats.tokens_lost[cause] += tokens
        worst = cause if tokens > losses[worst] else worst
    stats.requests[worst] += 1
    reason = reason if repeat is None else worst
    stats.prompt_tokens += request.prompt_length
    stats.tokens_restored += restored
    stats.tier_restores[tier] += bool(restored)
    lost_in = loss.tier if loss is not None and reason is loss.reason else None
    return Report(kv_matched, restored, reason, repeat, tier if restored else None, lost_in)


def _is_capped(request: Request, kv_matched: int, reason: Reason, placement: Placement) -> bool:
    """Whether the match stopped where the logprobs start, and well short of the prompt's end."""
    start = request.logprobs_from
    if start is None or start >= request.prompt_length - 1 or kv_matched + placement.page <= start:
        return False
    return reason is Reason.NEW_PROMPT or request.prompt_length - start >= placement.slack
