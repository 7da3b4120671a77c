"""Learns where each conversation's prompts part, and predicts where the next one will."""

from collections import OrderedDict

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.placement import habits
from sglang_gdn_cache.core.placement.exact import BY_CHANCE, Place, Placement
from sglang_gdn_cache.core.placement.habits import Habits
from sglang_gdn_cache.core.placement.turns import Conversation, Outline, Turn
from sglang_gdn_cache.core.prefix import Namespace
from sglang_gdn_cache.core.request import Request

_MAX_TENANTS = 4096
_MOST_FOLLOWERS = 3
"""A turn that more prompts continue is a shared prefix, and they are conversations of their own."""


class Partings:
    """A conversation has habits of its own, and a new one starts from those of its tenant.

    A tenant is a namespace of the tree. Nothing passes from one to another.
    """

    def __init__(self, history: History, placement: Placement) -> None:
        """Start with no habits but the innate ones."""
        self._history, self._placement = history, placement
        self._tenants: OrderedDict[Namespace, Habits] = OrderedDict()
        history.forget_turns()

    def expect(self, request: Request, restored: int) -> None:
        """Learn from where `request` has parted, and write where the next prompt is expected to."""
        page, length, shown = self._placement.page, request.prompt_length, request.boundaries
        earlier, start = None, request.kv_matched
        for landmark in self._history.trail(request):
            if landmark.owner and landmark.owner.conversation.namespace == request.namespace:
                earlier, start = landmark.owner, max(start, landmark.depth // page * page)
                break
        end = self._placement.prompt_end(length, shown) // page * page
        outline = Outline(shown, length, start, end)
        # Past this depth the tokens are the prompt's own, although the tree rounds to pages.
        opening = start + page - 1 + BY_CHANCE
        tenant = self._tenants.get(request.namespace, habits.INNATE)
        conversation = None if earlier is None else self._continued(earlier, outline)
        if is_new := conversation is None:
            own = tenant if tenant is habits.INNATE else habits.on_trial(tenant)
            conversation = Conversation(request.namespace, own, outline)
        assert conversation is not None
        if earlier is not None and abs(start - earlier.parted_at) >= BY_CHANCE:
            # Eviction may have cut short a match that ends at a checkpoint or before a landmark.
            is_exact = restored < request.kv_matched == start
            tenant = self._learn(conversation, tenant, earlier, start, is_exact)
        prompt = shown, length, restored, end
        request.expected, conversation.habits = habits.expect(conversation.habits, *prompt)
        if is_new and tenant is not habits.INNATE:
            tenant = habits.expect(tenant, *prompt)[1]
        elif is_new:
            tenant = conversation.habits
        if tenant is not habits.INNATE:
            self._remember(request.namespace, tenant)
        conversation.latest = outline
        request.turn, request.continues = Turn(conversation, outline, start), earlier
        request.parts_at = end
        for depth, place, _ in request.expected:
            if place is Place.LEARNED and opening <= depth < request.parts_at:
                request.parts_at = depth // page * page
        if opening < end:
            self._history.at(request, opening)

    def _continued(self, earlier: Turn, outline: Outline) -> Conversation | None:
        """The conversation of `earlier`, unless the new prompt only shares its preamble."""
        earlier.followers += 1
        preamble = earlier.outline.boundaries.system_end or 0
        if earlier.followers > _MOST_FOLLOWERS or outline.start < preamble + 2 * BY_CHANCE:
            return None
        return earlier.conversation

    def _learn(
        self, conversation: Conversation, tenant: Habits, earlier: Turn, depth: int, is_exact: bool
    ) -> Habits:
        """Teach a parting at `depth` to a conversation, and return its tenant's new habits.

        It is counted in the prompt that first had those tokens, which could have saved there.
        At a conversation's first rewrite that prompt only appended, so the latest one counts too.
        """
        earlier.parted_at, page = depth, self._placement.page
        outlines = [earlier.outline]
        if conversation is earlier.conversation and conversation.latest.start > depth:
            outlines.append(conversation.latest)
        for outline in outlines:
            if depth >= outline.end:
                continue
            parting = outline.boundaries.around(outline.length, depth)
            conversation.habits, tenant = (
                habits.confirm(known, parting, page)
                or (habits.add(known, parting, tries) if is_exact else known)
                for known, tries in ((conversation.habits, habits.TRIAL), (tenant, 0))
            )
        return tenant

    def _remember(self, namespace: Namespace, tenant: Habits) -> None:
        self._tenants[namespace] = tenant
        self._tenants.move_to_end(namespace)
        if len(self._tenants) > _MAX_TENANTS:
            self._tenants.popitem(last=False)
