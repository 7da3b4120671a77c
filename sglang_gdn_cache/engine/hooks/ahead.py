"""The wrappers of --gdn-cache-prefill-ahead. Each passes straight through without that flag."""

# mypy: disable-error-code="method-assign"

import functools
from collections.abc import Callable

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers.schedule_batch import NextBatchPlan, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler

from sglang_gdn_cache.engine.frontend.exchange import CURRENT, Api
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.scheduler.ahead import Ahead
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.seams import wraps, writes

Original = Callable[..., object]


@wraps(OpenAIServingChat, "_process_messages")
def keep_chat(
    original: Original,
    serving: OpenAIServingChat,
    request: ChatCompletionRequest,
    *args: object,
    **kwargs: object,
) -> object:
    """Keep the chat that a Responses request has become, with any stored history in it."""
    exchange = CURRENT.get()
    if exchange and exchange.api is Api.RESPONSES and settings.current().prefill_ahead:
        exchange.chat = exchange.chat or request
    return original(serving, request, *args, **kwargs)


@wraps(Scheduler, "run_event_loop")
@writes(Scheduler, "process_input_requests", "get_new_batch_prefill", "maybe_sleep_on_idle")
def run_event_loop(original: Original, scheduler: Scheduler) -> object:
    """Put `Ahead` into this scheduler's loop. Without the flag, a step then pays nothing for it."""
    cache = scheduler.tree_cache
    if not (isinstance(cache, GdnRadixCache) and cache.settings.prefill_ahead):
        return original(scheduler)
    ahead, sleep = Ahead(scheduler, cache), scheduler.maybe_sleep_on_idle
    process, prefill = scheduler.process_input_requests, scheduler.get_new_batch_prefill

    def plan(running_batch: ScheduleBatch) -> NextBatchPlan:
        return ahead.plan(running_batch, functools.partial(prefill, running_batch))

    scheduler.process_input_requests = lambda recv_reqs: process(ahead.screen(recv_reqs))
    scheduler.get_new_batch_prefill = plan
    scheduler.maybe_sleep_on_idle = lambda: None if ahead.has_work else sleep()
    return original(scheduler)
