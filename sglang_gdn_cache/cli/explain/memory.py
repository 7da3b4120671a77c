"""The cure for lost checkpoints, by which pools of the last tier are full.

No cure names unified memory: SGLang refuses it in too many launches, and it has costs of its own.
"""

from sglang_gdn_cache.cli.explain.figures import Figures
from sglang_gdn_cache.core.reporting.stats import METRIC_PREFIX

_BYTES = f"{METRIC_PREFIX}bytes"
_FULL = 0.9
_MOST_GROWTH = 3
_LARGER_HOST = "Raise --hicache-size if you gave it, or else --hicache-ratio."
_LARGER_DEVICE = (
    "Raise --mem-fraction-static and any --max-total-tokens, or add a host tier with "
    "--enable-hierarchical-cache"
)


def cure(figures: Figures) -> str:
    has_host = figures.total("sglang:hicache_host_total_tokens") > 0
    is_shared = "shared" in figures.by(_BYTES, "pool")
    if is_shared and not has_host:
        return f"{_LARGER_DEVICE}. With speculation, that must replace --enable-unified-memory."
    states, kv = _used_on_host(figures) if has_host else _used_on_device(figures)
    if (states > _FULL) == (kv > _FULL):
        return _LARGER_HOST if has_host else f"{_LARGER_DEVICE}."
    if is_shared:
        way = "lower" if states > kv else "raise"
        change = f"Give --hicache-size, and {way} --gdn-cache-host-kv-ratio."
    else:
        change = _other_split(figures, states, kv)
    fault = "slots are full while KV is" if states > kv else "KV is full while slots are"
    if has_host:
        return f"On the host, the {fault} to spare. {change} Or enlarge the host. {_LARGER_HOST}"
    return f"On the device, the {fault} to spare. {change}"


def _other_split(figures: Figures, states: float, kv: float) -> str:
    """Name sizes that hand half of the spare room to the full pool. The host follows the device.

    The running requests stay as they are, since under speculation each takes several states.
    """
    limits = [s.value for s in figures.samples if s.name == f"{METRIC_PREFIX}max_running"]
    slots, sizes = (
        figures.total(f"{METRIC_PREFIX}slots") / max(len(limits), 1),
        figures.by(_BYTES, "pool"),
    )
    if states > kv:
        factor, tokens = 1 + min((1 - kv) / 2 * sizes["kv"] / sizes["states"], _MOST_GROWTH), ""
    else:
        factor, tokens = (1 + states) / 2, ", and raise any --max-total-tokens"
    slots = max(round(slots * factor), 2)
    running = min([*limits, slots - 1])
    return (
        f"Give --max-mamba-cache-size {slots} --max-running-requests {running:.0f}, each times any "
        f"--attn-dp-size{tokens}."
    )


def _used_on_device(figures: Figures) -> tuple[float, float]:
    """The parts of the slots and of the KV that are in use."""
    free, sizes = figures.by(_BYTES, "pool", use="free"), figures.by(_BYTES, "pool")
    return 1 - free["states"] / max(sizes["states"], 1), 1 - free["kv"] / max(sizes["kv"], 1)


def _used_on_host(figures: Figures) -> tuple[float, float]:
    def used(part: str) -> float:
        name = f"sglang:hicache_host_{part}"
        return figures.total(name.format("used")) / max(figures.total(name.format("total")), 1)

    return used("mamba_{}_states"), used("{}_tokens")
