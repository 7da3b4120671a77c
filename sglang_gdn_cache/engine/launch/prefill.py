"""Whether a server's prefills can run in segments, and so need no cuts."""

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.environ import envs
from sglang.srt.layers.attention.linear.selection import LinearAttnLaunch

from sglang_gdn_cache.engine.seams.startup_shapes import Environment, LinearLaunch, ModelConfig


def why_cuts(model_config: ModelConfig) -> str | None:
    """What keeps the published settings from segments, if anything does."""
    if hybrid_gdn_config(model_config) is None:
        return "the model's linear layers are not SGLang's gated delta net"
    environment: Environment = envs
    if environment.SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND.get():
        return "SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND puts the scan inside a CUDA graph"
    launch: LinearLaunch = LinearAttnLaunch.from_published()
    if launch.full_prefill_cuda_graph:
        return "a full prefill CUDA graph holds the scan"
    return None
