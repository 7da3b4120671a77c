"""The paused contexts, and which of them are worth keeping room for."""

from collections import OrderedDict
from collections.abc import Iterator

from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.overload.contexts import Context
from sglang_gdn_cache.core.overload.pauses import Pauses
from sglang_gdn_cache.core.prefix import WINDOW
from sglang_gdn_cache.core.request import Request

MAX_PAUSED = 4096
_LEAST_REFIT_EVENTS = 8


class Leases:
    """A *lease* is the time for which a paused context's room is kept.

    First requests and later turns are followed by different pauses, so their leases differ.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._pauses = {False: Pauses(), True: Pauses()}
        self._paused: OrderedDict[int, Context] = OrderedDict()
        self._events = 0

    def name(self, request: Request) -> int | None:
        """The name of the landmark by which the next turn is known. A short prompt has none."""
        depth = request.parts_at
        return self._history.at(request, depth).name if depth >= WINDOW else None

    def pause(self, context: Context, now: float) -> None:
        if context.name is None:
            return
        if context.name in self._paused:
            self._end(context.name, now, returned=False)
        context.paused = now
        self._paused[context.name] = context
        self._events += 1
        if len(self._paused) > MAX_PAUSED:
            self._end(next(iter(self._paused)), now, returned=False)

    def resume(self, request: Request, arrived: float) -> Context | None:
        """End the pause of the context that `request` continues, cached or not, and return it."""
        for landmark in self._history.trail(request):
            if landmark.name in self._paused:
                return self._end(landmark.name, arrived, returned=True)
        return None

    def is_paused(self, context: Context) -> bool:
        return context.name is not None and self._paused.get(context.name) is context

    def seconds(self, now: float, worth: float) -> dict[bool, float]:
        """A lease's length by `Context.returning`, if a return repays `worth` seconds' wait."""
        if self._events >= max(_LEAST_REFIT_EVENTS, len(self._paused) // 8):
            self._events = 0
            for kind, pauses in self._pauses.items():
                pauses.fit(now - c.paused for c in self._paused.values() if c.returning is kind)
        return {kind: pauses.lease(worth) for kind, pauses in self._pauses.items()}

    def leased(self, now: float, seconds: dict[bool, float]) -> Iterator[Context]:
        longest = max(seconds.values())
        for context in reversed(self._paused.values()):
            if now - context.paused >= longest or not context.sample:
                return
            if now - context.paused < seconds[context.returning]:
                yield context

    def flush(self) -> None:
        """End every lease at a flush, but go on measuring how long the contexts pause."""
        for context in self._paused.values():
            context.forget_tokens()

    def _end(self, name: int, now: float, returned: bool) -> Context:
        context = self._paused.pop(name)
        self._pauses[context.returning].record(now - context.paused, returned)
        self._events += 1
        return context
