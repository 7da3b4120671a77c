"""Learns where each conversation's prompts part, and predicts where the next one will."""

from collections import OrderedDict

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.placement import habits
from sglang_gdn_cache.core.placement.exact import BY_CHANCE, Place, Placement
from sglang_gdn_cache.core.placement.habits import Habits
from sglang_gdn_cache.core.placement.turns import Conversation, Outline, Turn
from sglang_gdn_cache.core.prefix import Namespace
from sglang_gdn_cache.core.recent import remember
from sglang_gdn_cache.core.request import Request

_MAX_TENANTS, _MOST_FORKS = 4096, 8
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
        earlier, start = self._earlier(request)
        end = self._placement.prompt_end(length, shown) // page * page
        outline = Outline(shown, length, start, end)
        continued = None if earlier is None else _conversation_after(earlier, start)
        conversation = continued or self._begin(request.namespace, outline)
        turn = request.turn = Turn(conversation, outline, (start,))
        if earlier is not None:
            self._learn(earlier, turn, restored, request.kv_matched)
        known, prompt = conversation.habits, (shown, length, restored, end)
        request.expected, conversation.habits = habits.expect(known, *prompt)
        if continued is None and conversation.habits is not known:
            # A new conversation's tries are its tenant's too, or one-offs would never use them up.
            tenant = self._tenants.get(request.namespace, habits.INNATE)
            _, tenant = habits.expect(tenant, *prompt)
            remember(self._tenants, request.namespace, tenant, _MAX_TENANTS)
        conversation.latest, request.continues = outline, earlier
        request.parts_at = min(end, (length - self._placement.tail_tokens) // page * page)
        # From this depth on the tokens are the prompt's own, although the tree rounds to pages.
        opening = start + page - 1 + BY_CHANCE
        for depth, place, _ in request.expected:
            if place is Place.LEARNED and opening <= depth < request.parts_at:
                request.parts_at = depth // page * page
        if opening < end:
            self._history.at(request, opening)

    def _earlier(self, request: Request) -> tuple[Turn | None, int]:
        """The turn that `request` parts from, if any, and the tokens that they share at least."""
        for landmark in self._history.trail(request):
            if landmark.owner and landmark.owner.conversation.namespace == request.namespace:
                page = self._placement.page
                return landmark.owner, max(request.kv_matched, landmark.depth // page * page)
        return None, request.kv_matched

    def _begin(self, namespace: Namespace, outline: Outline) -> Conversation:
        if namespace in self._tenants:
            return Conversation(namespace, habits.on_trial(self._tenants[namespace]), outline)
        return Conversation(namespace, habits.INNATE, outline)

    def _learn(self, earlier: Turn, turn: Turn, restored: int, kv_matched: int) -> None:
        """Teach a turn's conversation and its tenant where it has parted from `earlier`.

        That prompt first had the tokens there, and so could have saved there. At a conversation's
        first rewrite it only appended, so the parting is counted in the latest prompt too.
        """
        conversation, page = turn.conversation, self._placement.page
        depth = turn.outline.start
        if depth >= earlier.outline.end or any(abs(depth - at) < BY_CHANCE for at in earlier.forks):
            return
        earlier.forks = (depth, *earlier.forks)[:_MOST_FORKS]
        partings = []
        # Eviction may have cut short a match that ends at a checkpoint, or before a landmark.
        if restored < kv_matched == depth:
            partings.append(earlier.outline.around(depth))
            if conversation is earlier.conversation and conversation.latest.start > depth:
                partings.append(conversation.latest.around(depth))
        hit = earlier.outline.around(restored if partings else depth)
        tenant = self._tenants.get(conversation.namespace, habits.INNATE)
        own, tenant = (habits.credit(each, hit, page) for each in (conversation.habits, tenant))
        for parting in partings:
            own = habits.learn(own, parting, page, habits.TRIAL)
            tenant = habits.learn(tenant, parting, page, 0)
        conversation.habits = own
        remember(self._tenants, conversation.namespace, tenant, _MAX_TENANTS)


def _conversation_after(earlier: Turn, shared: int) -> Conversation | None:
    """Count a follower of `earlier`. None if it shares no more than others do, and so is new."""
    earlier.followers += 1
    preamble = earlier.outline.boundaries.system_end or 0
    if earlier.followers > _MOST_FOLLOWERS or shared < preamble + 2 * BY_CHANCE:
        return None
    return earlier.conversation
