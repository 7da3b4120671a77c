"""Which requests wait for another's prefill, and which checkpoints a prefill is to leave."""

from sglang_gdn_cache.core.placement.exact import BY_CHANCE, Place, Placement, Prompt, Target
from sglang_gdn_cache.core.placement.partings import Partings
from sglang_gdn_cache.core.prefix import common_length
from sglang_gdn_cache.core.request import Phase, Request


class Admission:
    def __init__(self, placement: Placement, partings: Partings, max_waits: int) -> None:
        self._placement, self._partings, self._max_waits = placement, partings, max_waits
        self.leaders: dict[Request, None] = {}
        """Requests whose prompt is not yet all published, oldest first."""

    def targets(self, request: Request, restored: int) -> list[Target]:
        """The checkpoints that `request` should leave, if it starts from depth `restored`."""
        if request.guess is not None:
            return []
        if request.turn is None:
            self._partings.expect(request, restored)
        if not request.may_save:
            return []
        expected = request.expected
        for hint in request.hints:
            # A guess just before a hint would leave it no gain, and so its ttl no weight.
            expected = [
                each
                for each in expected
                if each.place is not Place.PART or not 0 <= hint - each.depth < BY_CHANCE
            ]
        prompt = Prompt(
            request.prompt_length,
            restored,
            max(request.kv_matched, request.shared),
            request.boundaries,
            request.hints,
            expected,
            request.kv_matched,
        )
        return self._placement.targets(prompt)

    def cut(self, request: Request, start: int, end: int) -> int | None:
        """Where a forward of `request` over [start, end) should stop instead, if anywhere."""
        if not self._placement.cuts:
            return None
        waiting = request.phase is Phase.WAITING
        targets = self.targets(request, start) if waiting else request.targets
        return self._placement.cut(targets, start, end)

    def wait(self, request: Request, restored: int) -> bool:
        """Have `request` wait for a prefill that will save a prefix which it would compute.

        That prefill gets a target at the end of the prefix. False if there is no such prefill.
        """
        worthwhile = restored + self._placement.worthwhile_tokens + self._placement.grid
        if worthwhile > request.match_limit:
            return False
        for leader in self.leaders:
            first_time = leader.name not in request.waited_for
            if first_time and len(request.waited_for) >= self._max_waits:
                continue
            if leader.namespace != request.namespace:
                continue
            shared = common_length(request.tokens, leader.tokens, worthwhile)
            shared = min(shared, request.match_limit)
            if shared <= leader.published_to:
                continue
            if first_time:
                request.waited_for.append(leader.name)
                request.shared = max(request.shared, shared)
                self._share(leader, shared)
            return True
        return False

    def _share(self, leader: Request, depth: int) -> None:
        """Tell a prefill under way that another request waits for its first `depth` tokens."""
        launched = leader.launched_to
        if depth > launched and (leader.shared <= launched or depth < leader.shared):
            leader.shared = depth
            leader.targets = self.targets(leader, launched)
