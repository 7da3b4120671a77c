"""Whether a server's prefills can take snapshots at any depth, and so need no cuts."""

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.configs.model_config import ModelConfig


def cause_of_cuts(model_config: ModelConfig) -> str:
    """Why prefills must be cut, if they must. Only gated-delta-net layers have our kernel."""
    if hybrid_gdn_config(model_config) is None:
        return "the model's linear layers are not SGLang's gated delta net"
    return ""


def describe(cause: str) -> str:
    if not cause:
        return "each forward saves at exact depths"
    return f"a forward saves once, on a grid, and is cut to save more, since {cause}"
