"""The wrapper of the data-parallel controller's round robin."""

import functools
from collections.abc import Callable

from sglang.srt.managers.data_parallel_controller import DataParallelController
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput

from sglang_gdn_cache.affinity import Conversations
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.launch.arguments import Arguments
from sglang_gdn_cache.engine.seams import uses, wraps, writes


@wraps(DataParallelController, "round_robin_scheduler")
def choose_rank(
    original: Callable[..., None], controller: DataParallelController, req: object
) -> None:
    """Send a conversation back to the data-parallel rank that holds its checkpoints."""
    if _is_ours_to_choose(controller) and isinstance(req, TokenizedGenerateReqInput):
        _turn_to_its_rank(controller, req)
    original(controller, req)


def _is_ours_to_choose(controller: DataParallelController) -> bool:
    """Whether the operator has left the choice open. Disaggregation needs predictable ranks."""
    given: Arguments = controller.server_args
    is_default = given.load_balance_method == "auto" and given.disaggregation_mode == "null"
    return is_default and settings.enabled()


@uses(DataParallelController, "_routable_workers")
@writes(DataParallelController, "round_robin_counter")
def _turn_to_its_rank(controller: DataParallelController, req: TokenizedGenerateReqInput) -> None:
    """Set the round robin to the rank of the request's conversation, or else to the idlest."""
    ranks, requests = controller._routable_workers(), controller.dp_budget.total_requests
    # A rank that has joined since the launch reports no load.
    if req.input_ids is None or not ranks or max(ranks) >= len(requests):
        return
    if req.routed_dp_rank not in (None, *ranks):
        return
    controller.refresh_load_budget()
    loads = {rank: requests[rank] for rank in ranks}
    tenant = f"{req.extra_key or ''}{req.lora_id or ''}", req.cache_salt or None
    rank = _conversations(controller).route(req.input_ids, tenant, loads, req.routed_dp_rank)
    requests[rank] += 1
    # Naming the rank in the request would falsify the count of those in flight, in /v1/loads.
    controller.round_robin_counter = ranks.index(rank)


@functools.lru_cache(maxsize=1)
def _conversations(controller: DataParallelController) -> Conversations:
    return Conversations(settings.current().tail_tokens)
