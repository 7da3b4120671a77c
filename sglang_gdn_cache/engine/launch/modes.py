"""SGLang's modes, and how far the cache supports each.

This table drives the check at start-up, `doctor` and docs/modes.md.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.environ import envs

from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.launch.facts import Launch
from sglang_gdn_cache.engine.launch.settings import ENABLE_FLAG, Settings, flag_of, only_decodes

logger = logging.getLogger(__name__)


class Support(StrEnum):
    RUN = "run on a live server"
    SOURCE = "checked against the source only"
    OVERRIDDEN = "overridden"
    REFUSED = "refused"


@dataclass(frozen=True)
class Mode:
    name: str
    support: Support
    applies: Callable[[Launch], object]
    note: str
    """For a refused mode, the cause and then the remedy."""
    needs_model: bool = False


def _run(name: str, applies: Callable[[Launch], object], note: str = "", **more: bool) -> Mode:
    return Mode(name, Support.RUN, applies, note, **more)


def _source(name: str, applies: Callable[[Launch], object], note: str, **more: bool) -> Mode:
    return Mode(name, Support.SOURCE, applies, note, **more)


def _overridden(name: str, applies: Callable[[Launch], object], note: str) -> Mode:
    return Mode(name, Support.OVERRIDDEN, applies, note)


def _refused(name: str, applies: Callable[[Launch], object], note: str, **more: bool) -> Mode:
    return Mode(name, Support.REFUSED, applies, note, **more)


def _refused_flag(flag: str, cause: str, remedy: str = "Drop one of the two flags.") -> Mode:
    field = flag.removeprefix("--").replace("-", "_")
    return _refused(flag, lambda launch: getattr(launch.args, field), f"{cause} {remedy}")


def _model(*architectures: str, note: str = "") -> Mode:
    return _run(
        ", ".join(architectures),
        lambda launch: launch.architecture in architectures,
        note,
        needs_model=True,
    )


_ACCEPTED = (
    "A checkpoint holds accepted tokens only. When a verify has run past a reply's end, as it "
    "usually has with overlap, the reply is kept to its last multiple of --mamba-track-interval."
)
_DRAFTS = ("NGRAM", "NEXTN", "EAGLE", "DFLASH", "DSPARK")
_OWN_STORE = "It brings a cache of its own."
_OWN_STATE = "The kernel keeps state outside the slot that a restore fills."

_RUN_MODELS = (
    _model("Qwen3_5ForCausalLM"),
    _model("Qwen3NextForCausalLM"),
    _model("Qwen3_5MoeForCausalLM"),
    _model(
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
        note="Prompts that differ in an image share nothing past its start.",
    ),
    _model(
        "Qwen4ExpForConditionalGeneration",
        note="A checkpoint also holds the windows of the per-layer embeddings. With sparse "
        "attention SGLang sets pages of 64 tokens, so hits end on multiples of 64.",
    ),
    _model(
        "NemotronHForCausalLM",
        "KimiLinearForCausalLM",
        note="Mamba2 and KDA layers take one snapshot in a forward, so their prefills are cut.",
    ),
)

_DECODE_SERVER = _run(
    "--disaggregation-mode decode",
    lambda launch: only_decodes(launch.args.disaggregation_mode),
    "It keeps SGLang's own cache, so no row on states applies to it.",
)
_ROLE_SWITCH = _refused_flag(
    "--enable-pd-role-switch", "A server keeps the cache that it started with, in either role."
)

_AHEAD_APART = _refused(
    f"{flag_of('prefill_ahead')} with --disaggregation-mode",
    lambda launch: (
        Settings.from_environment().prefill_ahead and launch.args.disaggregation_mode != "null"
    ),
    "The server that sees a reply is not the one that prefills. Drop one of the two flags.",
)

_FILES = ("file", "fast_file")
_STATELESS = ("aibrix", "eic", "simm", "tensorcast", "shm")
_REFUSED_STORAGE = (
    _refused(
        "--hicache-storage-backend aibrix, eic, simm, tensorcast or shm",
        lambda launch: launch.storage in _STATELESS,
        "It cannot hold a recurrent state. Choose file, fast_file or mooncake.",
    ),
    _refused(
        "any other --hicache-storage-backend",
        lambda launch: launch.storage not in (None, *_FILES, "mooncake", *_STATELESS),
        "Its pages carry no checksum and no identity of their weights, so a hit could be wrong. "
        "Choose file, fast_file or mooncake.",
    ),
    _refused(
        "--hicache-storage-backend with --kt-weight-path, --enable-paged-experts, "
        "--enable-hi-engram or --offload-group-size",
        lambda launch: launch.storage and launch.hides_weights,
        "The digest that names stored pages would miss the offloaded weights. "
        "Drop one of the two flags.",
    ),
    _refused(
        "--enable-deterministic-inference with --hicache-storage-backend",
        lambda launch: launch.args.enable_deterministic_inference and launch.storage,
        "A store may hold the checkpoints of a server without it. Drop one of the two flags.",
    ),
)

MODES = (
    *_RUN_MODELS,
    _run("--dtype bfloat16", lambda launch: launch.dtype == "bfloat16", needs_model=True),
    _run("--page-size", lambda launch: (launch.args.page_size or 1) > 1),
    _run("--enable-mixed-chunk", lambda launch: launch.args.enable_mixed_chunk),
    _run("--disable-overlap-schedule", lambda launch: launch.args.disable_overlap_schedule),
    _run("--enable-unified-memory", lambda launch: launch.args.enable_unified_memory),
    _run("--tp-size", lambda launch: launch.args.tp_size > 1, "Ranks decide alike."),
    _run("--pp-size", lambda launch: launch.args.pp_size > 1, "Stages decide alike."),
    _run(
        "--disaggregation-mode prefill",
        lambda launch: launch.args.disaggregation_mode == "prefill",
        "A request keeps its slot until its transfer has ended.",
    ),
    _DECODE_SERVER,
    _run("--dp-size", lambda launch: launch.args.dp_size > 1, "Each rank has its own pool."),
    _run(
        "--attn-dp-size",
        lambda launch: (launch.args.attn_dp_size or 1) > 1,
        "Each attention rank has its own pool.",
    ),
    _run(
        "--speculative-algorithm NGRAM",
        lambda launch: launch.speculation == "NGRAM",
        _ACCEPTED,
    ),
    _run(
        "--speculative-algorithm NEXTN or EAGLE",
        lambda launch: launch.speculation in ("NEXTN", "EAGLE"),
        _ACCEPTED,
    ),
    _run(
        "--speculative-algorithm DFLASH or DSPARK",
        lambda launch: launch.speculation in ("DFLASH", "DSPARK"),
        _ACCEPTED,
    ),
    _run(
        "--enable-linear-replayssm-spec",
        lambda launch: launch.args.enable_linear_replayssm_spec,
        "A running request's slot lags its ring of updates, so a reply is always kept to its last "
        "multiple of --mamba-track-interval.",
    ),
    _run(
        "--enable-streaming-session",
        lambda launch: launch.args.enable_streaming_session,
        "A session holds no memory between turns. Each turn hits the checkpoints of the one "
        "before, which can be evicted like any other.",
    ),
    _run(
        "--enable-deterministic-inference",
        lambda launch: launch.args.enable_deterministic_inference,
        "A hit gives the bits of a miss. For that, checkpoints lie in prompts only, on multiples "
        "of 64 tokens, and the next turn computes a reply again.",
    ),
    _run(
        "--enable-hierarchical-cache",
        lambda launch: launch.args.enable_hierarchical_cache,
        "Checkpoints move to the host with their KV, as the eviction policy chooses.",
    ),
    _run(
        "--hicache-storage-backend file or fast_file",
        lambda launch: launch.storage in _FILES,
        "Checkpoints outlive the server, and serve any other with the same weights and settings.",
    ),
    _run(
        "--hicache-storage-backend mooncake",
        lambda launch: launch.storage == "mooncake",
        "Checkpoints serve any server with the same weights and settings. It has run over TCP, "
        "and not over RDMA.",
    ),
    _run(
        "--enable-lora",
        lambda launch: launch.args.enable_lora or launch.args.lora_paths,
        "No checkpoint crosses adapters.",
    ),
    _source(
        "A GPU, with CUDA graphs",
        lambda launch: launch.args.device not in (None, "cpu"),
        "Nothing has run on a GPU; `make gpu-check` tests yours. SGLang chooses the GDN kernels by "
        "the card, FlashInfer's for prefill on an H100, and the start-up log names them. "
        "Neither they nor a prefill graph make a save cost a forward.",
    ),
    _source(
        "--linear-attn-*-backend flashinfer",
        lambda launch: "flashinfer" in launch.linear_kernels,
        "--linear-attn-backend flashinfer is applied to prefill and decode one by one, since "
        "SGLang turns snapshots off for the combined flag.",
    ),
    _source(
        "Other GDN, KDA and Mamba2 models",
        lambda launch: launch.snapshots and not any(mode.applies(launch) for mode in _RUN_MODELS),
        "They use the same pool and back ends.",
        needs_model=True,
    ),
    _source(
        "--enable-linear-replayssm-spec with KDA or Mamba2 layers",
        lambda launch: launch.args.enable_linear_replayssm_spec and not launch.is_gdn,
        "Their ring holds one verify's drafts, and each commit brings the slot up to date.",
        needs_model=True,
    ),
    _source(
        "--enable-deterministic-inference with KDA or Mamba2 layers",
        lambda launch: launch.args.enable_deterministic_inference and not launch.is_gdn,
        "They take SGLang's own snapshots, on the grid that it keeps for this flag.",
        needs_model=True,
    ),
    _overridden(
        "--mamba-radix-cache-strategy",
        lambda launch: launch.given.mamba_radix_cache_strategy not in ("auto", "extra_buffer"),
        "It sets how stock SGLang saves states. Here a request holds one slot, whatever it says.",
    ),
    _overridden(
        "--mamba-max-states-per-path",
        lambda launch: launch.given.mamba_max_states_per_path not in (None, -1),
        "Placement and the eviction policy decide how many checkpoints a path keeps.",
    ),
    _overridden(
        "--radix-eviction-policy",
        lambda launch: launch.given.radix_eviction_policy != "lru",
        "The cache chooses its own victims, by --gdn-cache-eviction.",
    ),
    _refused(
        "a model with no linear-attention layers",
        lambda launch: not launch.has_states,
        f"It has no recurrent state to cache. Drop {ENABLE_FLAG}.",
        needs_model=True,
    ),
    _refused(
        "a model whose kernels take no snapshots",
        lambda launch: launch.has_states and not launch.snapshots,
        f"SGLang cannot write its state from inside a prefill. Drop {ENABLE_FLAG}.",
        needs_model=True,
    ),
    _refused(
        "a model with sliding-window layers",
        lambda launch: launch.has_states and launch.has_windows,
        f"A checkpoint would need its window kept too. Drop {ENABLE_FLAG}.",
        needs_model=True,
    ),
    _refused(
        "--enable-mixed-chunk with sparse attention (QSA)",
        lambda launch: launch.args.enable_mixed_chunk and launch.has_sparse_attention,
        "A decode that joins a prefill has index keys in its request's pending ring, which a "
        "prefill does not read. Drop --enable-mixed-chunk.",
        needs_model=True,
    ),
    _refused(
        "--linear-attn-*-backend other than triton or flashinfer",
        lambda launch: launch.linear_kernels - {"triton", "flashinfer"},
        "Its snapshots have not been checked. Choose triton or flashinfer.",
    ),
    _refused(
        "any other --speculative-algorithm",
        lambda launch: launch.speculation not in (None, *_DRAFTS),
        f"How it commits accepted states has not been checked. Choose from {', '.join(_DRAFTS)}.",
    ),
    _refused(
        "--pp-size with speculation",
        lambda launch: launch.args.pp_size > 1 and launch.speculation,
        "A stage commits a verify's states outside any step. Drop one of the two flags.",
    ),
    _refused(
        "--pp-size with --enable-hierarchical-cache",
        lambda launch: launch.args.pp_size > 1 and launch.args.enable_hierarchical_cache,
        "Each stage would weigh a transfer by its own layers. Drop one of the two flags.",
    ),
    _ROLE_SWITCH,
    _AHEAD_APART,
    _refused(
        "--optimistic-prefill-attempts with a write-through host tier",
        lambda launch: (
            launch.args.optimistic_prefill_attempts
            and launch.args.enable_hierarchical_cache
            and launch.args.hicache_write_policy == "write_through"
            and launch.args.hicache_storage_backend is None
        ),
        "SGLang stops at the first such request of a model with states. "
        "Use --hicache-write-policy write_back.",
    ),
    _refused(
        "--dcp-size or --attn-cp-size",
        lambda launch: launch.args.dcp_size > 1 or (launch.args.attn_cp_size or 1) > 1,
        "Context parallelism splits a prefill across ranks, which shifts its snapshots. "
        "Use --tp-size alone.",
    ),
    _refused_flag("--enable-session-radix-cache", "It decides which checkpoints stay, as we do."),
    _refused_flag("--enable-two-batch-overlap", "SGLang takes no snapshots in a split batch."),
    _refused_flag(
        "--enable-linear-replayssm",
        "A slot's SSM matrix lags its ring of updates, so a promoted slot would be stale.",
    ),
    _refused_flag("--enable-int8-mamba-checkpoint", "A quantised state changes the answer."),
    _refused(
        "--enable-deterministic-inference with states of 16 bits",
        lambda launch: launch.args.enable_deterministic_inference and launch.rounds_states,
        "A checkpoint would round a state that a miss carries on in fp32. Use --mamba-ssm-dtype "
        "float32, and a SGLANG_MAMBA_CONV_DTYPE that holds the model's own.",
        needs_model=True,
    ),
    *_REFUSED_STORAGE,
    _refused(
        f"{flag_of('adopt_store')} without --hicache-storage-backend",
        lambda launch: Settings.from_environment().adopt_store and not launch.storage,
        "There is no store to adopt. Name the back end that wrote it, or drop the flag.",
    ),
    _refused(
        f"{flag_of('adopt_store')} with --hicache-storage-backend mooncake",
        lambda launch: Settings.from_environment().adopt_store and launch.storage == "mooncake",
        "Mooncake cannot list its objects, so old ones cannot be given an identity and a checksum. "
        "Drop the flag: they are never matched, and Mooncake evicts them in time.",
    ),
    _refused_flag("--enable-nvidia-megakernel", _OWN_STATE),
    _refused_flag("--enable-amd-monokernel", _OWN_STATE),
    _refused_flag("--enable-lmcache", _OWN_STORE),
    _refused_flag("--enable-flexkv", _OWN_STORE),
    _refused_flag("--enable-unified-cache-external-linker", _OWN_STORE),
    _refused_flag("--enable-hisparse", "It builds decode batches outside the usual steps."),
    _refused_flag("--dllm-algorithm", "A diffusion model computes tokens more than once."),
    _refused(
        "--disable-radix-cache",
        lambda launch: launch.args.disable_radix_cache,
        "Checkpoints live on the radix tree. Drop it, or the option that implies it.",
    ),
    _refused(
        "--hicache-host-memory-mode buffer_only",
        lambda launch: launch.args.hicache_host_memory_mode == "buffer_only",
        "It loads states past the tree. Use the default mode.",
    ),
    _refused(
        "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT",
        lambda launch: envs.SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT.get(),
        "A promoted slot stays on the device. Unset it.",
    ),
    _refused(
        "SGLANG_RUST_SERVER",
        lambda launch: envs.SGLANG_RUST_SERVER.get(),
        "Hints and reports pass through the Python front end. Unset it.",
    ),
)


def in_use(server_args: Arguments, with_model: bool = True) -> list[Mode]:
    """The modes that a launch uses, as far as SGLang has resolved its settings."""
    launch = Launch(server_args, resolving_view(server_args))
    of_decode = _DECODE_SERVER, _ROLE_SWITCH, _AHEAD_APART
    modes = of_decode if _DECODE_SERVER.applies(launch) else MODES
    return [mode for mode in modes if (with_model or not mode.needs_model) and mode.applies(launch)]


def refuse(server_args: Arguments, with_model: bool = True) -> None:
    """Raise ValueError, with each cause and remedy, if the launch uses a refused mode."""
    refused = [m for m in in_use(server_args, with_model) if m.support is Support.REFUSED]
    if refused:
        raise ValueError(_refusal_of(refused))


def storage_refusal(server_args: Arguments, backend: str) -> str:
    """Why `backend` may not be attached to a running server. Empty if it may."""
    launch = Launch(server_args, resolving_view(server_args), attached=backend)
    return _refusal_of(mode for mode in _REFUSED_STORAGE if mode.applies(launch))


def _refusal_of(refused: Iterable[Mode]) -> str:
    return "\n".join(f"{ENABLE_FLAG} does not work with {m.name}. {m.note}" for m in refused)


def warn(server_args: Arguments) -> None:
    for mode in in_use(server_args):
        if mode.support in (Support.SOURCE, Support.OVERRIDDEN):
            logger.warning("GDN cache, %s: %s. %s", mode.support, mode.name, mode.note)
