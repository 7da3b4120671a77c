"""Say what a running server's cache lost, why, and what to change.

It reads the metrics, so the server needs --enable-metrics. The counts are since its start.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sglang_gdn_cache.core.reasons import Reason, Skip
from sglang_gdn_cache.core.stats import METRIC_PREFIX

# A loss under this share of the prompt tokens is not worth a change.
_NEGLIGIBLE = 0.01
_FULL = 0.9

_CAUSES = {
    Reason.VARIES_EARLY: "the prompts part early from ones that they otherwise repeat",
    Reason.PROMPT_LOGPROBS: "the requests asked for their prompts' logprobs",
    Reason.NOT_CHECKPOINTED: "a prefix turned out to be shared only at its second use",
    Reason.SAVE_SKIPPED: "a checkpoint was wanted, but got no slot",
    Reason.EVICTED: "a checkpoint was evicted before its next use",
    Reason.NOT_LOADED: "the host or storage had a checkpoint, but it was not brought in time",
    Reason.STORAGE_MISMATCH: "storage had the prefix only from other weights or settings",
    Reason.STORAGE_DAMAGED: "a file in storage was cut short or altered",
}
_CURES = {
    Reason.VARIES_EARLY: "Move what varies to the prompt's end, and keep tools in one order. "
    "gdn_cache.parted_at in a reply says where.",
    Reason.PROMPT_LOGPROBS: "Raise logprob_start_len to the first token that you need scored.",
    Reason.NOT_CHECKPOINTED: "Mark the prefix's end with cache_control, prompt_cache_breakpoint "
    "or custom_params.gdn_checkpoints.",
    Reason.NOT_LOADED: "Add --hicache-storage-prefetch-policy wait_complete, or raise "
    "--hicache-size.",
    Reason.STORAGE_MISMATCH: "Launch the servers that share a folder alike.",
    Reason.STORAGE_DAMAGED: "The files have been written again. If it recurs, check the disk.",
}
_MORE_MEMORY = "Raise --mem-fraction-static, or add a host tier with --enable-hierarchical-cache."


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


class Figures:
    """The cache's series, summed over the data-parallel ranks."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        ours = [sample for sample in samples if sample.name.startswith(METRIC_PREFIX)]
        # With --enable-metrics-for-all-schedulers, each rank and stage repeats the counts.
        speakers = {s.labels.get("dp_rank"): _rank_of(s) for s in ours}
        self.samples = [s for s in ours if _rank_of(s) == speakers[s.labels.get("dp_rank")]]

    def by(self, name: str, label: str = "", **having: str) -> Counter[str]:
        sums: Counter[str] = Counter()
        for sample in self.samples:
            if sample.name == METRIC_PREFIX + name and having.items() <= sample.labels.items():
                sums[sample.labels.get(label, "")] += int(sample.value)
        return sums

    def is_full(self, pool: str) -> bool:
        uses = self.by("bytes", "use", pool=pool)
        return uses["free"] < (1 - _FULL) * uses.total()


def _rank_of(sample: Sample) -> tuple[str | None, str | None]:
    return sample.labels.get("pp_rank"), sample.labels.get("tp_rank")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", nargs="?", default="http://localhost:30000", help="the server (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        summary = summarise(_read(args.url))
    except ValueError as error:
        print(error, file=sys.stderr)
        return 1
    print(json.dumps(asdict(summary), indent=2) if args.json else _as_text(summary))
    return 0


def summarise(figures: Figures) -> Summary:
    counts, lost = figures.by("requests_total", "reason"), figures.by("tokens_lost_total", "reason")
    prompt_tokens = figures.by("prompt_tokens_total").total()
    losses = [
        Loss(reason, counts[reason], lost[reason], cause, _cure(reason, figures))
        for reason, cause in _CAUSES.items()
        if lost[reason] > _NEGLIGIBLE * prompt_tokens
    ]
    losses.sort(key=lambda loss: -loss.tokens)
    cached = figures.by("tokens_restored_total").total()
    return Summary(counts.total(), prompt_tokens, cached, lost.total(), losses)


def _read(server: str) -> Figures:
    base = server if "://" in server else f"http://{server}"
    url = base.rstrip("/").removesuffix("/metrics").removesuffix("/v1") + "/metrics"
    try:
        response = requests.get(url, timeout=30)
    except requests.RequestException as error:
        raise ValueError(f"No server answers at {url} ({type(error).__name__}).") from None
    if response.status_code == 404:
        raise ValueError(f"{url} does not exist. Start the server with --enable-metrics.")
    if not response.ok:
        raise ValueError(f"{url} gave {response.status_code} {response.reason}.")
    try:
        families = list(text_string_to_metric_families(response.text))
    except ValueError:
        raise ValueError(f"{url} does not serve Prometheus metrics.") from None
    figures = Figures(sample for family in families for sample in family.samples)
    if not figures.samples:
        raise ValueError(f"{url} has none of the cache's metrics. Add --enable-gdn-cache.")
    return figures


def _cure(reason: Reason, figures: Figures) -> str:
    if reason in _CURES:
        return _CURES[reason]
    skips = figures.by("skips_total", "cause")
    if reason is Reason.SAVE_SKIPPED and skips[Skip.NO_SLOT] >= skips[Skip.NOT_WORTH_IT]:
        return "Running requests held every slot. Lower --max-running-requests."
    if "shared" in figures.by("bytes", "pool"):
        return _MORE_MEMORY
    states, kv = figures.is_full("states"), figures.is_full("kv")
    if states and kv:
        return f"Both pools are full. {_MORE_MEMORY}"
    if states:
        return (
            "The slots are full while KV is to spare. Add --enable-unified-memory, or raise "
            "--max-mamba-cache-size or --mamba-full-memory-ratio."
        )
    if kv:
        return (
            "The KV is full while slots are to spare. Add --enable-unified-memory, or lower "
            "--max-mamba-cache-size or --mamba-full-memory-ratio."
        )
    return f"Add --enable-unified-memory, so that neither pool fills first. {_MORE_MEMORY}"


def _as_text(summary: Summary) -> str:
    if not summary.prompt_tokens:
        return "The server has had no requests."

    def share(tokens: int) -> str:
        return f"{tokens / summary.prompt_tokens:.1%}"

    new = summary.prompt_tokens - summary.cached_tokens - summary.lost_tokens
    lines = [
        f"{summary.requests:,} requests, {summary.prompt_tokens:,} prompt tokens: "
        f"{share(summary.cached_tokens)} cached, {share(summary.lost_tokens)} seen before but "
        f"computed again, {share(new)} new."
    ]
    for loss in summary.losses:
        lines += [f"{share(loss.tokens)} {loss.reason}: {loss.cause}.", f"    {loss.cure}"]
    return "\n".join(lines if summary.losses else [*lines, "No loss is worth a change."])
