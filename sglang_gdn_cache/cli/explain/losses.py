"""What the cache lost, by reason, and the cure for each."""

from dataclasses import dataclass

from sglang_gdn_cache.cli.explain import memory
from sglang_gdn_cache.cli.explain.figures import Figures
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX

# A loss under this share of the prompt tokens is not worth a change.
_NEGLIGIBLE = 0.01

_CAUSES = {
    Reason.VARIES_EARLY: "the prompts part early from ones that they otherwise repeat",
    Reason.PROMPT_LOGPROBS: "the requests asked for their prompts' logprobs",
    Reason.OTHER_KEY: "a request with another prompt_cache_key or extra_key had computed them",
    Reason.NOT_CHECKPOINTED: "a prefix turned out to be shared only at its second use",
    Reason.SAVE_SKIPPED: "a checkpoint was wanted, but got no slot",
    Reason.EVICTED: "a checkpoint was evicted before its next use",
    Reason.NOT_LOADED: "the host or storage had a checkpoint, but it was not brought in time",
    Reason.STORAGE_MISMATCH: "storage had the prefix only from other weights or settings",
    Reason.STORAGE_UNADOPTED: "storage had the prefix only from an earlier release",
    Reason.STORAGE_DAMAGED: "a file in storage was cut short or altered",
}
_CURES = {
    Reason.VARIES_EARLY: "Move what varies to the prompt's end, and keep tools in one order. "
    "gdn_cache.parted_at says where, in the reply to a request that has a cache_salt.",
    Reason.PROMPT_LOGPROBS: "Raise logprob_start_len to the first token that you need scored.",
    Reason.OTHER_KEY: "Use --gdn-cache-keys shared, which is the default, and send no extra_key "
    "that is only a label. cache_salt is what isolates clients.",
    Reason.NOT_CHECKPOINTED: "Mark the prefix's end with cache_control, prompt_cache_breakpoint "
    "or custom_params.gdn_checkpoints.",
    Reason.NOT_LOADED: "With storage, add --hicache-storage-prefetch-policy wait_complete. "
    "Without it, the device had no room for the load, so lower --max-running-requests.",
    Reason.STORAGE_MISMATCH: "Launch the servers that share a folder alike.",
    Reason.STORAGE_UNADOPTED: "If these weights and settings wrote the store, start once with "
    "--gdn-cache-adopt-store.",
    Reason.STORAGE_DAMAGED: "The files have been written again. If it recurs, check the disk.",
}


@dataclass(frozen=True)
class Loss:
    reason: str
    requests: int
    tokens: int
    cause: str
    cure: str


@dataclass(frozen=True)
class Summary:
    requests: int
    prompt_tokens: int
    cached_tokens: int
    lost_tokens: int
    losses: list[Loss]
    """Those worth a change, the largest first."""

    def lines(self) -> list[str]:
        if not self.prompt_tokens:
            return ["The cache has had no requests."]

        def share(tokens: int) -> str:
            return f"{tokens / self.prompt_tokens:.1%}"

        new = self.prompt_tokens - self.cached_tokens - self.lost_tokens
        lines = [
            f"{self.requests:,} requests, {self.prompt_tokens:,} prompt tokens: "
            f"{share(self.cached_tokens)} cached, {share(self.lost_tokens)} seen before but "
            f"computed again, {share(new)} new."
        ]
        for loss in self.losses:
            lines += [f"{share(loss.tokens)} {loss.reason}: {loss.cause}.", f"    {loss.cure}"]
        return lines if self.losses else [*lines, "No loss is worth a change."]


def summarise(figures: Figures) -> Summary:
    counts = figures.by(f"{METRIC_PREFIX}requests_total", "reason")
    lost = figures.by(f"{METRIC_PREFIX}tokens_lost_total", "reason")
    prompt_tokens = int(figures.total(f"{METRIC_PREFIX}prompt_tokens_total"))
    losses = [
        Loss(reason, int(counts[reason]), int(lost[reason]), cause, _cure(reason, figures))
        for reason, cause in _CAUSES.items()
        if lost[reason] > _NEGLIGIBLE * prompt_tokens
    ]
    losses.sort(key=lambda loss: -loss.tokens)
    cached = int(figures.total(f"{METRIC_PREFIX}tokens_restored_total"))
    return Summary(
        int(sum(counts.values())), prompt_tokens, cached, int(sum(lost.values())), losses
    )


def _cure(reason: Reason, figures: Figures) -> str:
    if reason in _CURES:
        return _CURES[reason]
    skips = figures.by(f"{METRIC_PREFIX}skips_total", "cause")
    if reason is Reason.SAVE_SKIPPED and skips[Skip.NO_SLOT] >= skips[Skip.NOT_WORTH_IT]:
        return "Running requests held every slot. Lower --max-running-requests."
    return memory.cure(figures)
