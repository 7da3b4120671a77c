"""Whether --gdn-cache-prefill-ahead would pay, or has paid."""

from dataclasses import dataclass

from sglang_gdn_cache.cli.explain.figures import Figures
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX

_FLAG = "--gdn-cache-prefill-ahead"
_WORTH_IT = 0.1
"""The share of the computed prompt tokens from which rewritten replies are worth a remark."""
_LEAST_USED = 1 / 3


@dataclass(frozen=True)
class Ahead:
    rewritten_share: float
    """Of the prompt tokens that requests computed, those of replies that the template rewrote."""
    is_busy: bool
    """Whether requests spend most of their time to the first token in the queue."""
    guesses: dict[str, int]
    """By outcome. Empty without the flag."""
    tokens: int
    tokens_saved: int

    @classmethod
    def of(cls, figures: Figures) -> "Ahead":
        def total(name: str) -> int:
            return int(figures.total(f"{METRIC_PREFIX}{name}_total"))

        computed = total("prompt_tokens") - total("tokens_restored")
        queued = figures.mean("sglang:queue_time_seconds") or 0
        first_token = figures.mean("sglang:time_to_first_token_seconds")
        guesses = figures.by(f"{METRIC_PREFIX}ahead_guesses_total", "outcome")
        return cls(
            rewritten_share=total("rewritten_tokens") / computed if computed else 0.0,
            is_busy=first_token is not None and queued > first_token / 2,
            guesses={outcome: int(count) for outcome, count in guesses.items() if count},
            tokens=total("ahead_tokens"),
            tokens_saved=total("ahead_tokens_saved"),
        )

    def lines(self) -> list[str]:
        if self.guesses:
            return self._what_it_did()
        if self.rewritten_share < _WORTH_IT:
            return []
        cure = f"Add {_FLAG}, which computes them while the user reads."
        if self.is_busy:
            cure = f"{_FLAG} would not pay: it needs idle time, and requests wait in the queue."
        return [
            f"{self.rewritten_share:.0%} of the computed prompt tokens are past replies, which the "
            "chat template has rewritten.",
            f"    {cure}",
        ]

    def _what_it_did(self) -> list[str]:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.guesses.items())
        said = (
            f"Prefill ahead computed {self.tokens:,} tokens, and next turns have used "
            f"{self.tokens_saved:,} so far. Its guesses: {counts}."
        )
        if self.tokens_saved >= _LEAST_USED * self.tokens:
            return [said]
        return [
            said,
            f"    If that share stays so low once users have had time to reply, drop {_FLAG}.",
        ]
