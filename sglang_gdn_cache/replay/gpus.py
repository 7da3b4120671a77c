"""The cards: the memory that they have left for KV and states, and the time that steps take."""

import re
from typing import NamedTuple

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.geometry import Geometry, Work
from sglang_gdn_cache.replay.simulation.costs import Costs


class Card(NamedTuple):
    """The makers' peak figures. A card with HBM holds as many GiB as its name has GB."""

    gib: float
    teraflops: float
    """Dense bf16."""
    memory_gb_per_second: float
    link_gb_per_second: float
    """To the host, in one direction."""


GPUS = {
    "a100-40gb": Card(40, 312, 1555, 32),
    "a100": Card(80, 312, 2039, 32),
    "b200": Card(180, 2250, 7700, 64),
    "h20": Card(96, 148, 4000, 64),
    "h100": Card(80, 989, 3350, 64),
    "h200": Card(141, 989, 4800, 64),
    "l4": Card(22.5, 121, 300, 32),
    "l40s": Card(45, 362, 864, 32),
    "mi300x": Card(192, 1307, 5300, 64),
}
# The rest goes to activations and CUDA graphs. SGLang calls this --mem-fraction-static.
STATIC_FRACTION = 0.85

# The parts of the peak figures that a server is taken to reach.
_DENSE_FLOPS, _EXPERT_FLOPS, _MEMORY, _LINK = 0.5, 0.25, 0.7, 0.8
# A layer's launches and collectives, in a prefill and in a graphed decode.
_PREFILL_LAYER_SECONDS, _DECODE_LAYER_SECONDS = 300e-6, 100e-6
# A decode step reads the experts that so many tokens choose.
_ROUTED_TOKENS = 32


def card_of(gpu: str) -> Card:
    """Find a card by the words of its name, as `nvidia-smi` prints it or shorter."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    name = next((name for name in GPUS if set(name.split("-")) <= set(words)), None)
    if name is None:
        raise ReplayError(f"--gpu {gpu!r} is not one of {', '.join(GPUS)}. Give --memory instead.")
    stated = [int(word[:-2]) for word in words if re.fullmatch(r"\d{1,4}gb", word)]
    return GPUS[name]._replace(gib=stated[0]) if stated else GPUS[name]


def memory_of(card: Card, count: int, weight_bytes: int, fraction: float = STATIC_FRACTION) -> int:
    usable = round(card.gib * 2**30 * count * fraction)
    if usable <= weight_bytes:
        raise ReplayError(
            f"The weights take {weight_bytes / 1e9:g} GB, and {count} of these cards can give "
            f"{usable / 1e9:.4g} GB. Raise --gpus, or give --weights if they are quantized."
        )
    return usable - weight_bytes


def costs_of(
    card: Card, count: int, work: Work, weight_bytes: int, geometry: Geometry, drafts: int = 0
) -> Costs:
    """Estimate the costs of a model on `count` cards. A decode step verifies `drafts` tokens.

    A prefill is bound by arithmetic, and a decode by reading the weights, the KV and the states.
    """
    flops = card.teraflops * 1e12 * count
    byte = 1 / (card.memory_gb_per_second * 1e9 * count * _MEMORY)
    share = work.active_parameters / work.parameters
    token = 2 * work.active_parameters / (flops * (_DENSE_FLOPS if share == 1 else _EXPERT_FLOPS))
    routed_bytes = weight_bytes * (1 - (1 - share) ** _ROUTED_TOKENS)
    tokens = max(drafts, 1)
    return Costs(
        prefill_step=work.layers * _PREFILL_LAYER_SECONDS,
        prefill_token=token,
        prefill_pair=4 * work.query_width / (flops * _DENSE_FLOPS),
        decode_step=work.layers * _DECODE_LAYER_SECONDS + routed_bytes * byte,
        decode_request=tokens * token + (1 + tokens) * geometry.state_bytes * byte,
        decode_context_token=geometry.token_bytes * byte,
        transfer_byte=1 / (card.link_gb_per_second * 1e9 * count * _LINK),
    )
