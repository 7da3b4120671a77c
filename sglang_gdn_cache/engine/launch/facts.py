"""The facts about a launch that the table of modes asks for."""

from dataclasses import dataclass
from types import SimpleNamespace

from sglang.srt.arg_groups.attention_hook import ssm_state_dtype
from sglang.srt.arg_groups.overrides import model_config_of, supports_mamba_cache_extra_buffer
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mambaish_config
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.layers.attention.qsa.config import is_qwen_qsa

from sglang_gdn_cache.engine.launch.arguments import Arguments


@dataclass(frozen=True)
class Launch:
    given: Arguments
    """The settings as the operator gave them."""
    args: Arguments
    """The settings with SGLang's decisions so far."""
    attached: str | None = None
    """A storage back end that is being attached to the running server."""

    @property
    def storage(self) -> str | None:
        return self.attached or self.args.hicache_storage_backend

    @property
    def hides_weights(self) -> bool:
        """Whether some weights are kept outside the model's parameters."""
        args = self.args
        elsewhere = args.kt_weight_path, args.enable_paged_experts, args.enable_hi_engram
        return any(elsewhere) or args.offload_group_size > 0

    @property
    def speculation(self) -> str | None:
        algorithm = self.args.speculative_algorithm
        return None if algorithm is None else str(algorithm).upper()

    @property
    def linear_kernels(self) -> set[str]:
        phases = ("", "decode_", "prefill_", "verify_")
        return {getattr(self.args, f"linear_attn_{phase}backend") for phase in phases} - {None}

    @property
    def model(self) -> ModelConfig:
        return model_config_of(self.args)

    @property
    def architecture(self) -> str:
        return str(self.model.hf_config.architectures[0])

    @property
    def dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def has_states(self) -> bool:
        return mambaish_config(self.model) is not None

    @property
    def is_gdn(self) -> bool:
        return hybrid_gdn_config(self.model) is not None

    @property
    def has_sparse_attention(self) -> bool:
        return is_qwen_qsa(self.model.hf_config)

    @property
    def rounds_states(self) -> bool:
        """Whether a slot holds a state in fewer bits than a prefill carries it in."""
        window = envs.SGLANG_MAMBA_CONV_DTYPE.get()
        exact = self.has_states and ssm_state_dtype(self.given) == "float32"
        return not exact or window not in ("float32", self.dtype)

    @property
    def snapshots(self) -> bool:
        """Whether the model's kernels can write a state from inside a prefill."""
        triton = SimpleNamespace(linear_attn_backend="triton")
        return bool(supports_mamba_cache_extra_buffer(triton, self.model.hf_config))

    @property
    def has_windows(self) -> bool:
        return bool(self.model.is_hybrid_swa)
