"""SGLang's requests, and the core's record of each, which is kept on it as `req.gdn`."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from sglang.srt.runtime_context import get_exec, get_serving

from sglang_gdn_cache.core.prefix import short_name
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.engine.frontend.hints import positions_of, ttls_of
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.engine.seams.shapes import Req

_record: Callable[[Req], Request] = attrgetter("gdn")


class Requests:
    def __init__(self) -> None:
        self.markers = Markers()
        self.running: dict[Request, Req] = {}
        """The way back, from admission to release."""
        self._latest: tuple[list[Req], list[Request]] = [], []

    def of(self, req: Req) -> Request:
        """The record of `req`, with its latest tokens."""
        request: Request | None = getattr(req, "gdn", None)
        if request is None:
            request = vars(req)["gdn"] = self._describe(req)
        request.tokens = req.full_untruncated_fill_ids
        return request

    def renew(self, req: Req) -> None:
        """Update the record, if any, of a waiting request that meets other weights than before."""
        if (request := getattr(req, "gdn", None)) is not None:
            fresh = self._describe(req)
            request.namespace, request.may_save = fresh.namespace, fresh.may_save
            request.visit.namespace = fresh.visit.namespace

    def of_running(self, reqs: Sequence[Req]) -> list[Request]:
        """Most decode batches repeat the one before, and comparing them touches no request."""
        if (batch := list(reqs)) != self._latest[0]:
            self._latest = batch, list(map(_record, batch))
        return self._latest[1]

    def _describe(self, req: Req) -> Request:
        length, sampling = len(req.origin_input_ids), req.sampling_params
        scores_prompt = req.return_logprob and req.logprob_start_len >= 0
        return Request(
            req.rid,
            req.full_untruncated_fill_ids,
            length,
            namespace=(short_name(req.extra_key), short_name(req.cache_salt)),
            # SGLang also writes a salt of its own there, for some prompts with media.
            is_salted=req._user_cache_salt is not None,
            adapter=req.lora_id,
            last_depth=length + max(sampling.max_new_tokens - 1, 0),
            will_continue=req.session is not None and req.session.streaming,
            may_save=not req.skip_radix_cache_insert
            and req.bidir_prefix_len < 0
            and req.beam_group is None,
            # With that flag SGLang frees a reply's KV at its end, even if the tree holds it.
            saves_reply=not get_serving().strip_thinking_cache
            # And decoding gives other bits than the prefill that a miss would run.
            and not get_exec().deterministic.enable_deterministic_inference,
            hints=positions_of(req),
            ttls=ttls_of(req),
            logprobs_from=req.logprob_start_len if scores_prompt else None,
            boundaries=self.markers.find(req.origin_input_ids),
        )
