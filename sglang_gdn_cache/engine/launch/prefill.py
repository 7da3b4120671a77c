"""Whether a server's prefills can run in segments, and so need no cuts."""

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.environ import envs
from sglang.srt.layers.attention.linear.selection import LinearAttnLaunch


def why_cuts(model_config: object) -> str | None:
    """What keeps the published settings from segments, if anything does."""
    if hybrid_gdn_config(model_config) is None:
        return "the model's linear layers are not SGLang's gated delta net"
    if envs.SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND.get():
        return "SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND puts the scan inside a CUDA graph"
    if LinearAttnLaunch.from_published().full_prefill_cuda_graph:
        return "a full prefill CUDA graph holds the scan"
    return None
