"""A request's report: how much of its prompt was reused, and why no more was."""

from typing import NamedTuple

from sglang_gdn_cache.core.misses import Evidence
from sglang_gdn_cache.core.placement import Placement
from sglang_gdn_cache.core.reasons import Loss, Reason, Tier, explain
from sglang_gdn_cache.core.repeats import LEAST_REPEATED, Repeat, Repeats
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.stats import Stats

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
    """Also counts the request. Its reason is the cause that cost it the most tokens."""
    kv_matched = max(request.kv_matched, restored)
    loss = evidence.deepest(request, restored, request.match_limit)
    if left_below is not None and left_below.depth - restored >= placement.slack:
        loss = left_below._replace(depth=max(left_below.depth, loss.depth if loss else 0))
    reason, lost = explain(kv_matched, restored, loss, placement.slack)
    known = restored + lost
    seen = repeats.observe(request.tokens, request.namespace, known) if repeats else Repeat(known)
    repeat = None
    if _is_capped(request, kv_matched, reason, placement):
        reason, lost = Reason.PROMPT_LOGPROBS, seen.parted_at - restored
    elif seen.tokens >= max(LEAST_REPEATED, _LEAST_SHARE * request.prompt_length):
        repeat = seen
    stats.tokens_lost[reason] += lost
    if repeat is not None:
        stats.tokens_lost[Reason.VARIES_EARLY] += repeat.tokens
        reason = Reason.VARIES_EARLY if repeat.tokens > lost else reason
    stats.requests[reason] += 1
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
