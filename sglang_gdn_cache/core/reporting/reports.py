"""A request's report: how much of its prompt was reused, and why no more was."""

from dataclasses import dataclass

from sglang_gdn_cache.core.catalog import Catalog
from sglang_gdn_cache.core.placement.exact import Placement
from sglang_gdn_cache.core.ports import Tree
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason, Report, Tier, explain
from sglang_gdn_cache.core.reporting.repeats import LEAST_REPEATED, Repeat, Repeats
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Match, Request

# Less repetition than this share of a prompt is not worth a report.
_LEAST_SHARE = 1 / 8


@dataclass(eq=False)
class Reporter:
    tree: Tree
    catalog: Catalog
    placement: Placement
    evidence: Evidence
    repeats: Repeats | None
    stats: Stats

    def report(self, request: Request, match: Match) -> None:
        """Count a request under the cause that cost it the most tokens, and write its report.

        Repetition is found by comparing clients' texts, and would let one client guess another's.
        So the counts have all of it, and a report only what comes from the request's own salt.
        """
        placement, repeats, stats = self.placement, self.repeats, self.stats
        restored, left_below, tier = match.depth, self._left_below(match), Tier.DEVICE
        if restored and match.slot is None:
            tier = self.catalog.entries[self.tree.node_of(request)].below
        kv_matched = max(request.kv_matched, restored)
        loss = self.evidence.deepest(request, restored, request.match_limit)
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
        request.report = Report(
            kv_matched, restored, reason, repeat, tier if restored else None, lost_in
        )

    def _left_below(self, match: Match) -> Loss | None:
        """A deeper checkpoint that a lower tier had, but did not bring in time."""
        entry = None if match.on_host is None else self.catalog.entries.get(match.on_host)
        if match.failed_fetch is None and entry is not None and entry.tier is not Tier.DEVICE:
            return Loss(entry.signature.prefix.depth, Reason.NOT_LOADED, entry.tier)
        return match.failed_fetch


def _is_capped(request: Request, kv_matched: int, reason: Reason, placement: Placement) -> bool:
    """Whether the match stopped where the logprobs start, and well short of the prompt's end."""
    start = request.boundaries.scored_from
    if start is None or start >= request.prompt_length - 1 or kv_matched + placement.page <= start:
        return False
    return reason is Reason.NEW_PROMPT or request.prompt_length - start >= placement.slack
