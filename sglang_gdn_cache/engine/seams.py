"""Every place where the package wraps SGLang's private code."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Seam:
    target: str
    """Dotted path of the function or method."""
    hook: str
    """`module:function`, called as `hook(original, *args, **kwargs)`."""
    why: str
    upstream: str
    """The change to SGLang that would remove the seam."""
    always: bool = False
    """Installed without the flag too."""


_HOOKS = "sglang_gdn_cache.engine.hooks"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_FRONTEND = "sglang_gdn_cache.engine.frontend"
_TOKENIZER_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"

SEAMS = (
    Seam(
        target="sglang.srt.server_args.ServerArgs.add_cli_args",
        hook="sglang_gdn_cache.engine.flags:add_cli_args",
        why="Adds our flags to the launcher.",
        upstream="Let plugins register command-line arguments.",
        always=True,
    ),
    Seam(
        target="sglang.srt.server_args.ServerArgs.from_cli_args",
        hook="sglang_gdn_cache.engine.flags:from_cli_args",
        why="Reads our flags, which ServerArgs would drop.",
        upstream="Hand plugins the parsed arguments.",
        always=True,
    ),
    Seam(
        target="sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
        "._calculate_mamba_ratio",
        hook=f"{_HOOKS}:slots_per_request",
        why="Sizes separate pools by the slots that a request really holds.",
        upstream="Ask the cache back end for its slots per request.",
    ),
    Seam(
        target="sglang.srt.mem_cache.kv.state_policy.StateSlotStrategy.slots_per_request",
        hook=f"{_HOOKS}:slots_per_request",
        why="The same for unified memory.",
        upstream="Ask the cache back end for its slots per request.",
    ),
    Seam(
        target=f"{_SCHEDULER}.get_prefill_adder_class",
        hook=f"{_HOOKS}:prefill_adder_class",
        why="Admission pins the hit, cuts a prefill and holds back requests that share one.",
        upstream="Let the cache supply the prefill adder.",
    ),
    Seam(
        target="sglang.srt.managers.schedule_batch.ScheduleBatch"
        "._mamba_radix_cache_v2_req_prepare_for_extend",
        hook=f"{_HOOKS}:no_tracking",
        why="Stock's snapshots go to standing tracking slots, which requests no longer hold.",
        upstream="Let the cache declare that it plans snapshots itself.",
    ),
    Seam(
        target=f"{_SCHEDULER}.run_batch",
        hook=f"{_HOOKS}:run_batch",
        why="Reserve and restore come just before a launch, and freeze just after.",
        upstream="Call the cache before and after each launch.",
    ),
    Seam(
        target=f"{_SCHEDULER}.process_batch_result",
        hook=f"{_HOOKS}:process_batch_result",
        why="A processed step ends its pins and publishes its decode saves.",
        upstream="Call the cache after each processed result.",
    ),
    Seam(
        target="sglang.srt.layers.attention.linear.gdn_backend.use_track_state_snapshot",
        hook=f"{_HOOKS}:exact_snapshots",
        why="Takes snapshots in fp32 where the kernel can, not rounded to bf16.",
        upstream="A setting for fp32 snapshots outside batch-invariant mode.",
    ),
    Seam(
        target=f"{_SCHEDULER}.get_output_streamer_class",
        hook=f"{_FRONTEND}.report:streamer_class",
        why="Sends each request's report out with its first output.",
        upstream="Let the cache attach an object to a request's meta_info.",
    ),
    Seam(
        target=f"{_TOKENIZER_MANAGER}.update_request_meta_info",
        hook=f"{_FRONTEND}.report:add_to_meta_info",
        why="Puts the report in meta_info as an object, where SGLang would make it a list.",
        upstream="Let the cache attach an object to a request's meta_info.",
    ),
    Seam(
        target=f"{_TOKENIZER_MANAGER}._validate_one_request",
        hook=f"{_FRONTEND}.hints:validate_request",
        why="Refuses a bad hint with a 400, once the prompt's length is known.",
        upstream="Let plugins validate a tokenized request.",
    ),
    Seam(
        target="sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat"
        "._convert_to_internal_request",
        hook=f"{_FRONTEND}.anthropic:add_hints",
        why="Turns Anthropic's cache_control marks, which SGLang drops, into hints.",
        upstream="Let plugins amend the request that a chat route has rendered.",
    ),
)

_installed: dict[Seam, Callable[..., Any]] = {}


def install(seams: Iterable[Seam] = SEAMS) -> None:
    """Wrap the target of each seam, once. Raises if a target is missing."""
    for seam in seams:
        if seam in _installed:
            continue
        owner, name = _locate(seam)
        found = inspect.getattr_static(owner, name)
        is_descriptor = isinstance(found, classmethod | staticmethod)
        wrapper = _wrap(found.__func__ if is_descriptor else found, pkgutil.resolve_name(seam.hook))
        setattr(owner, name, type(found)(wrapper) if is_descriptor else wrapper)
        _installed[seam] = wrapper


def not_in_force() -> list[Seam]:
    """The seams that were never installed, or that something has since replaced."""
    return [seam for seam in SEAMS if not _in_force(seam)]


def _in_force(seam: Seam) -> bool:
    if seam not in _installed:
        return False
    current = getattr(*_locate(seam))
    ours = _installed[seam]
    return inspect.unwrap(getattr(current, "__func__", current), stop=lambda f: f is ours) is ours


def _locate(seam: Seam) -> tuple[Any, str]:
    path, _, name = seam.target.rpartition(".")
    return pkgutil.resolve_name(path), name


def _wrap(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return wrapper
