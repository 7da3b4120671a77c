"""SGLang's requests, and the core's record of each, which is kept on it as `req.gdn`."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec.structs import replace
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import get_exec, get_schedule, get_serving

from sglang_gdn_cache.core import Boundaries, Request
from sglang_gdn_cache.engine.frontend import conversations, parts
from sglang_gdn_cache.engine.frontend.hints import ttls_of
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.engine.seams import uses

_record: Callable[[Req], Request] = attrgetter("gdn")


def record_of(req: Req) -> Request | None:
    """The record of `req`, or None if the cache has not yet needed one."""
    return getattr(req, "gdn", None)


def hit_of(req: Req) -> int:
    """The tokens that the latest match of `req` found, on the device and on the host."""
    return req.prefix_len + req.host_hit_length


class Requests:
    def __init__(self) -> None:
        self.markers = Markers()
        self.running: dict[Request, Req] = {}
        """SGLang's request for each record, from admission to release."""
        self.queued: dict[Request, Req] = {}
        """The same for the requests that admission has seen, until they first start."""
        self._latest: tuple[list[Req], list[Request]] = [], []

    def of(self, req: Req) -> Request:
        """The record of `req`, brought up to date. The first call creates it."""
        if (request := record_of(req)) is None:
            request = req.gdn = self._describe(req)  # type: ignore[attr-defined]
        request.tokens, request.was_retracted = req.full_untruncated_fill_ids, req.retracted_stain
        return request

    def of_running(self, reqs: Sequence[Req]) -> list[Request]:
        """A batch's records. Most decode batches repeat the last, which is quick to find out."""
        if (batch := list(reqs)) != self._latest[0]:
            self._latest = batch, list(map(_record, batch))
        return self._latest[1]

    def queue(self, req: Req) -> Request:
        """Note that `req` is waiting, so that `take_aborted` can find it, and return its record."""
        request = self.of(req)
        if not request.was_retracted:
            self.queued[request] = req
        return request

    def take_aborted(self) -> list[Request]:
        """Return those that were aborted in the queue, of which SGLang does not tell a cache."""
        aborted = [request for request, req in self.queued.items() if req.finished()]
        for request in aborted:
            del self.queued[request]
        return aborted

    def start(self, req: Req) -> Request:
        """Note that `req` has been admitted, and return its record."""
        request = self.of(req)
        self.queued.pop(request, None)
        self.running[request] = req
        return request

    def end(self, request: Request) -> None:
        """Note that a request has been released."""
        self.queued.pop(request, None)
        self.running.pop(request, None)

    def renew(self, req: Req) -> None:
        """Update the record, if any, of a waiting request that meets other weights than before."""
        if (request := record_of(req)) is not None:
            request.enter(req.extra_key, req.cache_salt)
            request.may_save = _may_save(req)

    @uses(Req, "_user_cache_salt")
    def _describe(self, req: Req) -> Request:
        """Build a record. Only under its client's own salt may a report draw on other prompts."""
        length, sampling, ttls = len(req.origin_input_ids), req.sampling_params, ttls_of(req)
        request = Request(
            req.rid,
            req.full_untruncated_fill_ids,
            length,
            # SGLang also writes a salt of its own to `cache_salt`, for some prompts with media.
            is_salted=req._user_cache_salt is not None,
            adapter=req.lora_id,
            priority=_priority_of(req),
            conversation=conversations.name_of(req),
            last_depth=length + max((sampling.max_new_tokens or 0) - 1, 0),
            will_continue=req.session is not None and req.session.streaming,
            may_save=_may_save(req),
            # With that flag SGLang frees a reply's KV at its end, even if the tree holds it.
            saves_reply=not get_serving().strip_thinking_cache
            # And decoding gives other bits than the prefill that a miss would run.
            and not get_exec().deterministic.enable_deterministic_inference,
            ttls=ttls,
            hints=tuple(sorted(ttls)),
            boundaries=self._boundaries(req),
        )
        request.enter(req.extra_key, req.cache_salt)
        return request

    def _boundaries(self, req: Req) -> Boundaries:
        shown = self.markers.find(req.origin_input_ids)
        if req.sampling_params.custom_params:
            shown = replace(shown, parts=parts.starts_in(req, shown))
        if req.multimodal_inputs is not None:
            shown = replace(shown, media_end=parts.media_end(req, shown))
        if req.return_logprob and req.logprob_start_len >= 0:
            shown = replace(shown, scored_from=req.logprob_start_len)
        return shown


def _may_save(req: Req) -> bool:
    return not req.skip_radix_cache_insert and req.bidir_prefix_len < 0 and req.beam_group is None


def _priority_of(req: Req) -> int:
    schedule = get_schedule()
    if not schedule.enable_priority_scheduling or req.priority is None:
        return 0
    return -req.priority if schedule.schedule_low_priority_values_first else req.priority
