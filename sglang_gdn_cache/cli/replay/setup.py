"""Turns the options of `replay` into the servers and the load that they describe."""

import argparse
import math
from dataclasses import replace
from statistics import fmean

from sglang_gdn_cache.cli.replay.options import DEFAULTS, flag
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.geometry import Geometry, Model, load_model
from sglang_gdn_cache.replay.gpus import card_of, costs_of, memory_of
from sglang_gdn_cache.replay.results import Agents, Setup
from sglang_gdn_cache.replay.search.contestants import (
    CAPPED,
    CONTESTANTS,
    DEFAULT,
    TUNED,
    Contestant,
    with_routers,
)
from sglang_gdn_cache.replay.search.searches import MAX_AGENTS
from sglang_gdn_cache.replay.simulation.costs import Costs, load_costs
from sglang_gdn_cache.replay.traces.timing import Timing
from sglang_gdn_cache.replay.traces.trace import Trace

_MAX_SECONDS = 7 * 86400
_MAX_REPLICAS = 64
_MAX_DRAFTS = 64
# An open loop times an output token as if so many requests were decoding.
_OPEN_LOOP_BATCH = 8
# The recommended flags repeat any of these that is not at its default.
_SERVER_FLAGS = (
    *("page_size", "kv_cache_dtype", "qsa_indexer_dtype"),
    *("mamba_ssm_dtype", "chunked_prefill_size"),
)
# SGLang sets this for a model with sparse attention, whatever --page-size says.
_SPARSE_PAGE = 64


def check(args: argparse.Namespace) -> None:
    page, chunk, drafts = (
        args.page_size,
        args.chunked_prefill_size,
        args.speculative_num_draft_tokens,
    )
    closed, agents = is_closed(args), args.agents or []
    faults = {
        "Give --memory or --gpu.": not args.memory and args.gpu is None,
        "--chunked-prefill-size must be a multiple of 64.": chunk % 64,
        "--page-size must be 1, 2, 4 and so on up to 256.": 256 % page,
        "--chunked-prefill-size must be a multiple of --page-size.": chunk % page,
        f"--agents is limited to {MAX_AGENTS}.": args.ttft is None
        and max(agents, default=0) > MAX_AGENTS,
        "Give several --agents or several --memory, but not both.": len(agents) > 1
        and sum(map(len, args.memory or ())) > 1,
        f"--replicas is limited to {_MAX_REPLICAS}.": args.replicas > _MAX_REPLICAS,
        "--replicas needs an open loop. Drop --agents or --ttft.": closed and args.replicas > 1,
        f"--seconds must be between 1 and {_MAX_SECONDS}.": not 1 <= args.seconds <= _MAX_SECONDS,
        "--weights needs --gpu. --memory is what the weights leave.": args.weights and not args.gpu,
        "--gpus and --tp-size must agree, since both describe one replica.": args.gpus
        and args.tp_size not in (None, args.gpus),
        "--mem-fraction-static must be at most 1.": args.mem_fraction_static > 1,
        f"--speculative-num-draft-tokens must be 0, or from 2 to {_MAX_DRAFTS}.": drafts == 1
        or drafts > _MAX_DRAFTS,
        "--accept-length must be from 1 to --speculative-num-draft-tokens.": not (
            1 <= args.accept_length <= max(drafts, 1)
        ),
    }
    for message, found in faults.items():
        if found:
            raise ReplayError(message)


def check_loop(args: argparse.Namespace) -> None:
    """Refuse in an open loop the options of a closed one. Call it before defaults are filled in."""
    names = "max_pause", "seconds", "costs"
    given = [flag(name) for name in names if getattr(args, name) is not None]
    given += ["--agentx"] * args.agentx + [CAPPED] * (CAPPED in (args.contestants or ()))
    if given and not is_closed(args):
        raise ReplayError(f"{given[0]} needs a closed loop. Give --agents or --ttft.")


def is_closed(args: argparse.Namespace) -> bool:
    return args.agents is not None or args.ttft is not None


def setup_of(args: argparse.Namespace) -> tuple[Setup, list[int]]:
    """Return the setup, and the memory sizes at which to replay it."""
    gpus, drafts = args.tp_size or args.gpus or 1, args.speculative_num_draft_tokens
    model = load_model(args.model)
    geometry = model.geometry(
        gpus, args.kv_cache_dtype, args.mamba_ssm_dtype, bool(drafts), args.qsa_indexer_dtype
    )
    memories = list(dict.fromkeys(each for several in args.memory or () for each in several))
    if not memories:
        card = card_of(args.gpu)
        memories = [memory_of(card, gpus, _weights(args, model), args.mem_fraction_static)]
    timing = _timing(args, Timing())
    pause = math.inf if args.max_pause is None else args.max_pause
    arguments = {"max_running_requests": args.max_running_requests}
    if args.host_memory or args.hicache_ratio:
        arguments["hicache_write_policy"] = args.hicache_write_policy
    setup = Setup(
        geometry,
        timing,
        args.chunked_prefill_size,
        _SPARSE_PAGE if model.replicated.index_keys else args.page_size,
        args.host_memory,
        Agents(1, pause, args.seconds, args.agentx) if is_closed(args) else None,
        _costs(args, model, geometry, gpus) or Costs(decode_step=timing.token_seconds),
        args.replicas,
        gpus,
        args.hicache_ratio,
        drafts,
        args.accept_length,
        {name: value for name, value in arguments.items() if value is not None},
    )
    return setup, memories


def timed_for(trace: Trace, setup: Setup, args: argparse.Namespace) -> Setup:
    """Give an open loop the card's times for a prefill and a token of the trace's mean sizes."""
    if setup.agents or args.gpu is None:
        return setup
    cached = round(fmean(request.reusable for request in trace))
    length = round(fmean(request.prompt_len for request in trace))
    step = setup.costs.decode(_OPEN_LOOP_BATCH, _OPEN_LOOP_BATCH * length)
    derived = Timing(setup.costs.prefill([(cached, length - cached)]), step / setup.accepted)
    return replace(setup, timing=_timing(args, derived))


def costs_source(args: argparse.Namespace) -> str:
    if args.costs:
        return "from --costs"
    if args.gpu is None:
        return "assumed for any model, since there is no --gpu or --costs"
    return "estimated from the model's sizes and the card's rates"


def contestants_of(args: argparse.Namespace) -> dict[str, Contestant]:
    usual = [*DEFAULT, *[CAPPED] * (args.agents is not None and args.ttft is None)]
    if args.agentx or args.replicas > 1:
        usual = ["gdn", "stock", CAPPED] if args.agentx else ["gdn"]
    names = list(args.contestants or usual)
    found = {name: CONTESTANTS[name] for name in names + [TUNED] * args.tune}
    for name, each in found.items():
        if each.options is not None and (seconds := args.gdn_cache_max_hold_seconds) is not None:
            found[name] = replace(each, options=replace(each.options, max_hold_seconds=seconds))
    return with_routers(found) if args.replicas > 1 else found


def common_flags(args: argparse.Namespace, setup: Setup) -> list[str]:
    """The flags that every contestant's launch has, besides its own."""
    flags = [f"--tp-size {setup.gpus}"] * (setup.gpus > 1)
    for name in (*_SERVER_FLAGS, "mem_fraction_static"):
        if getattr(args, name) != DEFAULTS.get(name):
            flags.append(f"{flag(name)} {getattr(args, name)}")
    if setup.drafts:
        flags.append(
            f"--speculative-algorithm NEXTN --speculative-num-steps {setup.drafts - 1} "
            f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {setup.drafts}"
        )
    if setup.host_memory:
        gigabytes = max(1, round(setup.host_memory / setup.gpus / 1e9))
        flags.append(f"--enable-hierarchical-cache --hicache-size {gigabytes}")
    elif setup.host_ratio:
        flags.append(f"--enable-hierarchical-cache --hicache-ratio {setup.host_ratio:g}")
    return flags


def _timing(args: argparse.Namespace, default: Timing) -> Timing:
    given = {"prefill_seconds": args.prefill_ms, "token_seconds": args.token_ms}
    return replace(default, **{name: value for name, value in given.items() if value is not None})


def _weights(args: argparse.Namespace, model: Model) -> int:
    if (weights := args.weights or model.weight_bytes) is None:
        cause = "The model's folder has no .safetensors files to weigh"
        if model.replicated.ngram:
            cause = "The model's files include an n-gram table, which SGLang may keep on the host"
        raise ReplayError(f"{cause}. Give --weights.")
    return int(weights)


def _costs(args: argparse.Namespace, model: Model, geometry: Geometry, gpus: int) -> Costs | None:
    if args.costs:
        return load_costs(args.costs)
    if args.gpu is None:
        return None
    card, drafts = card_of(args.gpu), args.speculative_num_draft_tokens
    if model.work is None:
        raise ReplayError(
            "The model's config lacks hidden_size, num_attention_heads or the sizes of its MLPs, "
            "from which its costs follow. Give --costs, or --memory in place of --gpu."
        )
    return costs_of(card, gpus, model.work, _weights(args, model), geometry, drafts)
