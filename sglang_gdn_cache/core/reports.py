"""A request's report: how much of its prompt was reused, and why no more was."""

from typing import NamedTuple

from sglang_gdn_cache.core.misses import Evidence
from sglang_gdn_cache.core.placement import Placement
from sglang_gdn_cache.core.reasons import Reason, explain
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

    def as_json(self) -> dict[str, int | str]:
        fields: dict[str, int | str] = {"kv_matched": self.kv_matched, "restored": self.restored}
        fields["reason"] = self.reason.value
        if self.repeat is not None:
            fields |= {"parted_at": self.repeat.parted_at, "repeated": self.repeat.tokens}
        return fields


def report(
    request: Request,
    restored: int,
    placement: Placement,
    evidence: Evidence,
    repeats: Repeats | None,
    stats: Stats,
) -> Report:
    """Also counts the request. Its reason is the cause that cost it the most tokens."""
    kv_matched = max(request.kv_matched, restored)
    loss = evidence.deepest(request, restored, request.match_limit)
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
    return Report(kv_matched, restored, reason, repeat)


def _is_capped(request: Request, kv_matched: int, reason: Reason, placement: Placement) -> bool:
    """Whether the match stopped where the logprobs start, and well short of the prompt's end."""
    start = request.logprobs_from
    if start is None or start >= request.prompt_length - 1 or kv_matched + placement.page <= start:
        return False
    return reason is Reason.NEW_PROMPT or request.prompt_length - start >= placement.slack
