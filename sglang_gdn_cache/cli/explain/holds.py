"""Which requests were held back in overload, and for how long."""

from dataclasses import dataclass

from sglang_gdn_cache.cli.explain.figures import Figures
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX


@dataclass(frozen=True)
class Holds:
    requests: int
    prompt_tokens: int
    seconds: float
    """The sum of their waits."""
    now: int
    longest_now_seconds: float

    @classmethod
    def of(cls, figures: Figures) -> "Holds":
        return cls(
            requests=int(figures.total(f"{METRIC_PREFIX}held_back_total")),
            prompt_tokens=int(figures.total(f"{METRIC_PREFIX}held_back_tokens_total")),
            seconds=figures.total(f"{METRIC_PREFIX}held_back_seconds_total"),
            now=int(figures.total(f"{METRIC_PREFIX}held_back")),
            longest_now_seconds=figures.most(f"{METRIC_PREFIX}longest_hold_seconds"),
        )

    def lines(self) -> list[str]:
        said = []
        if self.requests:
            said.append(
                f"Held back: {self.requests:,} requests, on average of "
                f"{self.prompt_tokens / self.requests:,.0f} prompt tokens and for "
                f"{self.seconds / self.requests:,.1f} s."
            )
        if self.now:
            said.append(
                f"Held now: {self.now:,}, the oldest for {self.longest_now_seconds:,.1f} s."
            )
        advice = (
            '    The server\'s log names each one, after "GDN cache held". Add a replica, or lower '
            "--gdn-cache-max-hold-seconds."
        )
        return [" ".join(said), advice] if said else []
