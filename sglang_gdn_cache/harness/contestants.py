"""Our cache, and the settings of stock SGLang that it is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sglang_gdn_cache.harness.server import Server


@dataclass(frozen=True)
class Contestant:
    name: str
    flags: tuple[object, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def server(self, model: str | Path, *flags: object, log: Path | None = None) -> Server:
        return Server(model, *self.flags, *flags, env=self.env, log=log)

    def plus(self, name: str, *flags: object, **env: str) -> "Contestant":
        return Contestant(f"{self.name}, {name}", (*self.flags, *flags), {**self.env, **env})

    def graphed(self) -> "Contestant":
        """Return this setting with the scan in the prefill graph, which needs Triton's scan."""
        flags = "--linear-attn-prefill-backend", "triton"
        return self.plus("graphed", *flags, SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND="1")


_EVERY_BOUNDARY = ("--hybrid-cache-checkpoints-level", 3)
_SKIP_DECODE_LOCK = {"SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": "1"}

OURS = Contestant("ours", ("--enable-gdn-cache",))
OURS_SERIAL = Contestant("ours, no overlap", (*OURS.flags, "--disable-overlap-schedule"))
AHEAD = Contestant("ours, ahead", (*OURS.flags, "--gdn-cache-prefill-ahead"))
DEFAULT = Contestant("stock default")
EAGER = Contestant("stock eager", _EVERY_BOUNDARY)
DENSE = Contestant("stock eager, every 64", (*_EVERY_BOUNDARY, "--mamba-track-interval", 64))
FEWEST_SLOTS = Contestant(
    "stock fewest slots", ("--mamba-radix-cache-strategy", "extra_buffer_lazy"), _SKIP_DECODE_LOCK
)
NO_BUFFER = Contestant(
    "stock no_buffer",
    ("--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule", *_EVERY_BOUNDARY),
    _SKIP_DECODE_LOCK,
)
UNIFIED = Contestant(
    "stock unified memory", (*FEWEST_SLOTS.flags, "--enable-unified-memory"), _SKIP_DECODE_LOCK
)
