"""Whether a server's prefills can take snapshots at any depth, and so need no cuts."""

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.configs.model_config import ModelConfig


def cuts(model_config: ModelConfig) -> bool:
    """Whether prefills must be cut. Only gated-delta-net layers have our snapshot kernel."""
    return hybrid_gdn_config(model_config) is None


def describe(model_config: ModelConfig, has_unknown_parts: bool = False) -> str:
    """Say how prefills save. Only a built pool can tell whether a slot has unknown parts."""
    if cuts(model_config):
        cause = "the model's linear layers are not SGLang's gated delta net"
    elif has_unknown_parts:
        cause = "a slot holds a part that our snapshots do not write"
    else:
        return "each forward saves at exact depths"
    return f"a forward saves once, on a grid, and is cut to save more, since {cause}"
